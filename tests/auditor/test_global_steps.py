"""Drift and stalls have the global step of their own step, or none."""

import pytest

from auditor.reports import Job, idle, progress, waiter
from auditor.story import Story
from gradaudit_auditor.offline import import_batches
from gradaudit_auditor.queries import open_files
from gradaudit_protos.v1.ingest_pb2 import RunEnd


def batches(job, rank, rounds_and_global_steps, first=16):
    """Rank 2's weights differ from round `first` on."""
    for rounds, global_step in rounds_and_global_steps:
        digests = {number: 7 for number in rounds if rank == 2 and number >= first}
        yield job.batch(rank, progress(rounds, None, digests, global_step=global_step))


def drift(*reports):
    story = Story()
    for report in reports:
        for rank in range(3):
            story.take(*batches(story.job, rank, [report]))
    return story.only


@pytest.mark.parametrize(
    ("reports", "global_step"),
    [
        # The script's count stood still for two steps, before and after the drift.
        ([(range(5), 105), (range(5, 12), 110), (range(12, 20), 118), (range(20, 30), 126)], 113),
        # Four backwards to an update: known only if a report fell in that update.
        ([(range(15), 103), (range(15, 20), 105)], 103),
        ([(range(10), 102), (range(10, 20), 105)], None),
    ],
)
def test_a_drift_is_numbered_by_the_reports_around_it(reports, global_step):
    incident = drift(*reports)
    assert (incident["step"], incident["global_step"]) == (15, global_step)


def test_a_range_of_steps_is_given_in_the_scripts_numbers():
    incident = drift((range(10), 110), (range(18, 20), 120))
    assert incident["summary"].endswith("since one of global steps 109 to 117")


def test_drift_between_nodes_is_numbered_too(tmp_path):
    job, paths = Job(node_only=True), [tmp_path / f"{rank}.db" for rank in range(3)]
    for rank, path in enumerate(paths):
        import_batches(path, batches(job, rank, [(range(20), 120)]), RunEnd(run_id="run"))
    (incident,) = open_files(paths).all_incidents()
    assert (incident["step"], incident["global_step"]) == (15, 115)


def test_a_stall_takes_its_global_step_from_progress():
    story = Story(2).send(1, idle(7, 10, skipped_backward_step=7))
    story.send(0, waiter(7), idle(7, 10, in_collective=True, global_step=107))
    assert (story.only["step"], story.only["global_step"]) == (7, 107)
    assert "no backward at global step 107" in story.only["summary"]
