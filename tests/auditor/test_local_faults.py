"""Conflicts and the other faults that each rank finds by itself."""

from auditor.reports import cause, finding
from auditor.story import Story


def test_one_place_is_one_incident_whose_origins_met_it_first():
    story = Story()
    for rank, round in enumerate((2, 2, 1000)):
        story.send(rank, finding("silent_mutation", round, cause=cause(7), count=rank + 1))
    assert story.blames() == [("silent_mutation", 2, [0, 1])]
    assert story.only["count"] == 3


def test_a_finding_without_a_cause_joins_the_one_of_its_round():
    story = Story().send(0, finding("version_conflict", 4, diagnosing=True))
    story.send(1, finding("version_conflict", 4, cause=cause(7, writer="user")))
    assert story.blames() == [("version_conflict", 4, [0, 1])]
    assert story.only["cause"]["writer"] == "user"
    assert len(story.shown) == 1


def test_a_second_place_in_one_round_does_not_take_the_id_of_the_first():
    story = Story().send(0, finding("silent_mutation", 0, id="a", cause=cause(9), time=1.0))
    first = story.only
    story.send(0, finding("silent_mutation", 0, id="b", cause=cause(1), time=2.0))
    assert len(story.incidents) == 2
    assert first in story.incidents


def test_without_a_line_the_tensor_tells_faults_apart():
    story = Story()
    for rank, tensor in enumerate(("a.weight", "a.weight", "b.weight")):
        story.send(rank, finding("missing_gradient", 1, cause={"tensor": tensor}))
    found = {one["cause"]["tensor"]: one["origin_ranks"] for one in story.incidents}
    assert found == {"a.weight": [0, 1], "b.weight": [2]}
