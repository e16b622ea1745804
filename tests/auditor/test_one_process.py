"""A world of one, where a round is a backward and a step is an update."""

from auditor.reports import cause, finding, origin, progress, received, spike
from auditor.story import Story
from gradaudit_protos.v1.ingest_pb2 import Finding


def at(found: Finding, step: int, last_step: int | None = None) -> Finding:
    found.step, found.last_step = step, step if last_step is None else last_step
    found.global_step, found.last_global_step = 100 + step, 100 + found.last_step
    return found


def span(incident) -> tuple:
    return tuple(incident[key] for key in ("count", "step", "last_step", "last_global_step"))


def test_steps_and_not_backwards_are_counted_under_accumulation():
    story = Story(1).send(0, at(origin(12, count=3, last_round=23), 3, 5))
    assert span(story.only) == (3, 3, 5, 105)
    assert span(story.send(0, at(origin(40), 10)).only) == (4, 3, 10, 110)
    for kind in ("scaler_overflow", "silent_mutation"):
        found = at(finding(kind, 12, count=2, last_round=31), 3, 7)
        assert span(Story(1).send(0, found).only) == (2, 3, 7, 107)


def test_two_faulty_micro_batches_of_one_step_are_one_step():
    for phase in ("input", "backward"):
        fields = {"cause": cause(phase=phase), "evidence": {"action": "skip"}}
        story = Story(1).send(0, at(origin(12, **fields), 3), at(origin(13, **fields), 3))
        assert (story.only["count"], story.only["skipped_steps"]) == (1, 1)


def test_a_later_trial_does_not_take_the_place_of_the_first_fault():
    for kind in ("nonfinite", "silent_mutation", "scaler_overflow"):
        first, second = (finding(kind, round, cause=cause()) for round in (8, 52))
        assert span(Story(1).send(0, at(first, 8), at(second, 2)).only) == (2, 8, 2, 102)


def test_the_runs_step_starts_again_with_a_trial():
    story = Story(1).send(0, progress(range(50), step=50, global_step=50))
    story.send(0, progress(range(50, 53), step=3, global_step=3))
    story.send(0, at(origin(40), 40), progress(range(45)))  # Both come late.
    assert (story.attempt.summary.step, story.attempt.summary.global_step) == (3, 3)


def test_a_spike_is_the_agents_to_decide_and_nothing_speaks_of_peers():
    decided = spike(37, 80.0)
    decided.summary = "the gradient norm is 80 times its median"
    incident = Story(1).send(0, decided).only
    assert (incident["origin_ranks"], incident["summary"]) == ([0], decided.summary)
    others = (spike(37, 5000.0), received(3))
    for each in (incident, *(Story(1).send(0, other).end().only for other in others)):
        words = " ".join((each["summary"], each["evidence"]["why"], each["evidence"]["fix"]))
        assert not any(word in words for word in ("rank", "peer", "reduc")), words
