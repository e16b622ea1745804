"""Drift, spikes and stalls, which only the auditor can see."""

import pytest

from auditor.reports import cause, finding, idle, origin, progress, site, spike, waiter
from auditor.story import Story
from gradaudit_auditor.correlate.observations import PeerNorms
from gradaudit_protos.v1.ingest_pb2 import WeightDigests


def drifting(story, odd=2, first=6, rounds=range(10), **fields):
    for rank in range(story.job.world_size):
        digests = {number: 7 for number in rounds if rank == odd and number >= first}
        parameters = WeightDigests(round=8, parameters=b"aaXbcX" if digests else b"aabbcc")
        story.send(rank, progress(rounds, None, digests, parameter_digests=[parameters], **fields))
    return story


def test_drift_names_the_step_the_odd_rank_and_the_parameters():
    story = drifting(Story(), global_step=510)
    assert story.blames() == [("replica_drift", 5, [2])]
    assert story.only["global_step"] == 505
    assert story.only["cause"]["tensor"] == "body.bias"
    assert story.only["evidence"]["parameters"] == ["body.bias", "head.weight"]


def test_drift_without_a_majority_blames_nobody():
    story = drifting(Story(2), odd=1, bypassed=True)
    assert story.blames() == [("replica_drift", 5, [])]
    assert "never called" in story.only["summary"]


def test_drift_after_a_gap_gives_a_range_and_no_step():
    story = drifting(Story(), rounds=[0, 1, 2, 7, 8])
    assert story.blames() == [("replica_drift", None, [2])]
    assert "steps 2 to 6" in story.only["summary"]


def test_drift_waits_for_the_other_ranks_and_then_does_not_guess():
    story = Story(4).send(0, progress(range(3))).send(1, progress(range(3)))
    story.send(2, progress(range(3), digests={2: 7}))
    assert story.incidents == []
    assert story.wait(5).blames() == [("replica_drift", None, [])]
    assert story.send(3, progress(range(3))).blames() == [("replica_drift", 1, [2])]


def test_drift_is_found_long_after_the_window_has_moved_on():
    story = Story()
    for start in range(0, 12_000, 500):
        drifting(story, first=6000, rounds=range(start, start + 500))
    assert story.blames() == [("replica_drift", 5999, [2])]


def test_unknown_digests_and_joined_ranks_are_not_drift():
    story = Story().send(0, progress(range(9), digests={4: 0}))
    story.send(1, progress(range(9))).send(2, progress(range(3), joined=True))
    assert story.end().incidents == []


@pytest.mark.parametrize(("custom", "reduced", "count"), [(1, 0.9, 0), (1, 0.5, 1), (0, 0.9, 1)])
def test_a_hook_that_keeps_replicas_apart_is_not_drift(custom, reduced, count):
    story = Story(2)
    story.job.model.custom_reduction = bool(custom)
    story.send(0, progress(range(4)))
    story.send(1, progress(range(4), digests={3: 7}, reduced_norms=[0.5, 0.5, reduced, reduced]))
    assert len(story.end().incidents) == count


def test_only_a_model_s_own_group_is_compared():
    story = Story(6)
    story.job.model.group_ranks[:] = [1, 3, 5]
    assert drifting(story, odd=3).blames() == [("replica_drift", 5, [3])]


@pytest.mark.parametrize(("round", "kinds"), [(5, 1), (1, 2), (8, 2)])
def test_drift_just_after_a_nan_belongs_to_it(round, kinds):
    story = drifting(Story().send(2, origin(round)))
    assert len({incident["kind"] for incident in story.incidents}) == kinds


def spiking(story, round, norms, usual=1.0):
    for rank, norm in enumerate(norms):
        findings = [spike(round, norm, usual)] if norm > 50 * usual else []
        story.send(rank, *findings, progress([round], {round: norm}))
    return story


@pytest.mark.parametrize(
    ("norms", "expected"),
    [
        ((1, 1, 1e4), [[2]]),
        ((1, 1e4, 1e4), [[1, 2]]),
        ((60, 1e4), [[1]]),
        ((40, 40, 60), []),
        ((2e3, 3e3, 4e3), [[0, 1, 2]]),
        ((2e3,), [[0]]),
    ],
)
def test_a_spike_with_no_cause_must_stand_out_from_the_peers(norms, expected):
    story = spiking(Story(len(norms)), 37, norms)
    assert story.blames() == [("gradient_spike", 37, ranks) for ranks in expected]
    assert len(story.shown) == len(expected)


def test_repeated_spikes_are_one_warning_with_a_count():
    story = spiking(spiking(Story(), 37, (1, 1, 1e4)), 90, (1, 1, 1e5))
    assert (story.only["severity"], story.only["count"]) == ("warning", 2)


STACK = [site(1, "torch/utils/data.py", library=True), site(40), site(60)]


def waiting(story, ranks=(0, 2), seconds=10):
    for rank in ranks:
        story.send(rank, waiter(6), idle(6, seconds, in_collective=True))
    return story


def test_a_stall_names_the_rank_and_its_line_and_is_resolved():
    story = waiting(Story().send(1, idle(6, 10, stack=STACK, skipped_backward_step=6)))
    assert story.blames() == [("rank_stall", 6, [1])]
    assert story.only["cause"]["site"] == {"file": "train.py", "line": 40}
    assert "no backward at step 6" in story.only["summary"]
    assert len(story.only["evidence"]["stack"]) == 3
    assert not story.only["resolved"]
    story.send(0, waiter(6, 12, revision=2, resolved=True)).send(1, progress([6, 7]))
    assert (story.only["resolved"], story.only["origin_ranks"]) == (True, [1])


def test_blame_and_line_outlive_the_job():
    story = waiting(Story().send(1, idle(6, 10, stack=STACK)))
    story.send(1, idle(6, 20, stack=[site(99)])).send(1, idle(6, 21), goodbye=True)
    story.wait(100).end(exit_status=1)
    assert (story.only["origin_ranks"], story.only["cause"]["site"]["line"]) == ([1], 40)


@pytest.mark.parametrize("activity", ["checkpoint", "compile", "diagnosis"])
def test_a_checkpoint_may_take_three_times_the_limit(activity):
    story = Story()
    for seconds, expected in ((10, 0), (29, 0), (30, 1)):
        story.send(1, idle(6, seconds, stack=STACK, activity=activity))
        assert len(waiting(story, seconds=seconds).incidents) == expected


def test_a_checkpoint_that_ends_in_time_leaves_no_incident():
    story = waiting(Story().send(1, idle(6, 10, activity="checkpoint")))
    story.send(1, idle(6, 15, stack=STACK)).send(0, waiter(6, 16, revision=2, resolved=True))
    assert not story.end().shown


def test_a_silent_rank_is_blamed_only_by_elimination():
    def last_reported_long_ago(story):
        for rank in range(3):
            story.send(rank, idle(6, 0))
        return story.wait(10)

    story = waiting(last_reported_long_ago(Story()), ranks=[0])
    assert story.blames() == [("rank_stall", 6, [])]
    assert waiting(story, ranks=[2]).blames() == [("rank_stall", 6, [1])]
    on_another_node = waiting(Story(node_only=True).wait(10), seconds=30)
    assert on_another_node.blames() == [("rank_stall", 6, [])]
    on_this_node = waiting(last_reported_long_ago(Story(node_only=True)), seconds=30)
    assert on_this_node.blames() == [("rank_stall", 6, [1])]


def test_silence_is_not_held_against_a_rank_while_the_auditor_was_away():
    story = Story().send(1, idle(6, 0)).wait(10)
    story.attempt.listening_since = story.now
    assert waiting(story).wait(30).incidents == []
    assert story.wait(31).blames() == [("rank_stall", 6, [1])]


def test_old_news_from_a_slow_queue_blames_nobody():
    story = waiting(Story().send(1, idle(5, 0.1)))
    story.send(1, idle(6, 10, in_collective=True))
    for _ in range(5):
        waiting(story.wait(1)).send(1, idle(6, 10, in_collective=True))
    assert story.blames() == [("rank_stall", 6, [])]


def test_a_joined_rank_is_no_culprit():
    story = Story().send(2, idle(2, 10, joined=True)).send(1, idle(6, 10))
    assert waiting(story, ranks=[0]).blames() == [("rank_stall", 6, [1])]


@pytest.mark.parametrize(
    ("skipped", "interrupted", "count"), [(4, False, 1), (None, False, 0), (4, True, 0)]
)
def test_an_early_failure_is_a_stall_only_after_a_skipped_backward(skipped, interrupted, count):
    story = Story(2).send(1, idle(9, 0, skipped_backward_step=skipped), goodbye=True)
    story.send(0, waiter(9, 0.2, failed=True), goodbye=True)
    story.end(exit_status=1, interrupted=interrupted)
    assert story.blames() == [("rank_stall", 9, [1])] * count
    assert len(story.shown) == count


@pytest.mark.parametrize(("round", "kinds"), [(6, 1), (1, 2)])
def test_a_stall_just_after_a_conflict_belongs_to_it(round, kinds):
    story = Story().send(1, finding("version_conflict", round, cause=cause()), idle(6, 10))
    assert len(waiting(story).incidents) == kinds


def test_reports_that_arrive_together_give_what_they_give_one_by_one():
    def report(rank):
        return progress(range(9), {7: 1.0 + rank}, {8: 5} if rank in (4, 5) else {})

    apart, together = Story(12), Story(12)
    for rank in (*range(12), 3, 4):
        apart.send(rank, report(rank))
        batch = together.job.batch(rank, report(rank))
        together.attempt.add(batch.rank, batch, together.now)
    assert together.end().blames() == apart.end().blames() == [("replica_drift", 7, [4, 5])]
    for story in (apart, together):
        assert story.attempt.observer.ledgers["net"].peer_norms(7, [0]) == PeerNorms(
            median=7, compared=11, complete=True
        )
