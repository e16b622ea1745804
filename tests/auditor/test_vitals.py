"""What is kept of a run's progress for people to look at, and who may read it."""

import pytest

from auditor.harness import wait_for
from auditor.reports import Job, origin, progress
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.ingest.norm_curve import NormCurve
from gradaudit_auditor.queries import open_auditor
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import Progress


def test_a_long_curve_is_bounded_and_keeps_a_spike_of_one_step():
    curve = NormCurve()
    for first in range(0, 50_000, 1000):
        rounds = range(first, first + 1000)
        norms = [{31_337: 900.0, 40_000: float("inf")}.get(number, 0.5) for number in rounds]
        curve.add(progress(rounds, reduced_norms=norms, global_step=rounds.stop + 7))
    assert len(curve.high) <= 1024
    assert [at for at, norm in enumerate(curve.high) if norm != 0.5] == [31_337 // curve.width]
    assert set(curve.low) == {0.5}
    assert curve.high_at[31_337 // curve.width] == 31_337 % curve.width
    assert curve.global_steps[-1] == [50_000, 50_007]


def test_a_curve_that_an_older_release_stored_goes_on_without_its_places():
    curve = NormCurve(width=2, low=[1.0] * 1023, high=[2.0] * 1023, round=2046, step=2046)
    curve.add(progress(range(2046, 2050), reduced_norms=[1.5, 9, 3, 4]))
    assert (curve.width, curve.high[-3:], curve.high_at[-3:]) == (4, [2, 9, 4], [None, 3, 1])


@pytest.mark.parametrize(("rounds", "step"), [(range(100, 110), 10), (range(40), 10)])
def test_a_curve_is_by_step_when_rounds_begin_late_or_accumulate(rounds, step):
    curve = NormCurve()
    norms = [1.0] * len(rounds)
    curve.add(Progress(rounds=rounds, reduced_norms=norms, round=rounds.stop, step=step))
    assert curve.high == [1.0] * 10


def test_a_report_from_between_a_backward_and_its_update_leaves_no_gap():
    curve = NormCurve()
    for rounds, step in ((range(4), 3), (range(4, 9), 9), (range(9, 10), 9), (range(10, 12), 12)):
        curve.add(Progress(rounds=rounds, reduced_norms=rounds, round=rounds.stop, step=step))
    assert curve.high == list(range(12))


def test_the_curve_and_the_ranks_are_stored_and_go_on_after_a_restart(start, db):
    auditor, job = start(db), Job(5)
    for rank in range(4):
        norms = dict.fromkeys(range(8), 6.0 if rank == 2 else 1.0)
        auditor.stream(job.batch(rank, progress(range(8), norms), goodbye=True)).ack()
    auditor.end()
    ranks = auditor.queries.ranks("run")
    assert ranks["states"] == ["exited"] * 4 + ["missing"]
    assert ranks["norm_ratios"] == [1, 1, 6, 1, None]
    assert auditor.queries.ranks("run", "1") == auditor.queries.ranks("run", "first") == ranks
    assert (ranks["job"], auditor.queries.ranks("run", "2")) == ({"script": "train.py"}, None)
    assert (ranks["hosts"][2], ranks["steps"][2]) == ("node-2", 8)
    auditor.close()
    auditor = start(db)
    auditor.stream(job.batch(4, progress(range(8, 12)), goodbye=True)).ack()
    (history,) = wait_for(lambda: auditor.queries.history("run"))
    assert history["norms"]["high"] == [0.5] * 12
    assert (auditor.queries.history("absent"), auditor.queries.ranks("absent")) == ([], None)


def test_a_job_reads_its_own_attempts_with_the_reporting_token_and_nothing_else(start, sqlite):
    token = Credentials(token="report")
    auditor = start(sqlite, token, report_token="report", read_token="read")
    for run_id, attempt in (("ours", "mine"), ("ours", "later"), ("theirs", "secret")):
        job = Job(1, run_id, attempt_id=attempt, attempt_started=len(attempt))
        auditor.deliver(job.batch(0, origin(3), progress(range(4))))
    with open_auditor(auditor.addresses.listen, token, own_attempts=["mine"]) as job:
        (incident,) = job.incidents(run_id="ours").incidents
        assert incident["attempt"] == job.history("ours", "mine")[0]["attempt"] == "mine"
        (run,) = job.runs(run_id="ours")
        assert "later" not in repr(run)
        assert job.history("ours") == job.history("theirs") == job.runs(run_id="theirs") == []
        assert job.incidents(run_id="theirs").incidents == []
        for refused in (job.runs, job.running, job.incidents, job.hosts, lambda: job.ranks("ours")):
            with pytest.raises(AuditorError, match="not for reading"):
                refused()
    stranger = open_auditor(auditor.addresses.listen, Credentials(), own_attempts=["mine"])
    with stranger, pytest.raises(AuditorError, match="needs a token"):
        stranger.incidents(run_id="ours")
