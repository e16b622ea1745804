"""Ranks that hold different pieces of one model are compared with their equals only."""

import pytest

from auditor.reports import MODEL, idle, origin, progress
from auditor.story import Story
from gradaudit_auditor.correlate.facts import Member
from gradaudit_auditor.store.records import dump_member
from gradaudit_cli.render.explanation import explain
from gradaudit_protos.v1.ingest_pb2 import Batch, Model

ROUNDS = range(8)


def send(story, rank, topology, *items):
    """Each stage has a parameter of its own, which its first rank names."""
    names = [f"stage{rank}.weight"] if rank < 2 else []
    story.job.model = Model(key=MODEL, topology=topology, parameter_names=names)
    return story.send(rank, *items)


def of_two_stages(rank):
    return {"replica": rank // 2, "stages": [rank % 2], "equal_ranks": range(rank % 2, 6, 2)}


def weights(digest_of, collectives=0, **fields):
    """Two rounds make a step."""
    digests = {number: digest_of(number) for number in ROUNDS}
    steps = [number // 2 for number in ROUNDS]
    counts = [collectives] * len(ROUNDS)
    return progress(ROUNDS, digests=digests, steps=steps, collectives=counts, **fields)


@pytest.mark.parametrize("odd", [None, 3])
def test_a_stage_is_compared_with_its_own_replicas(odd):
    story = Story(6)
    for rank in range(6):
        own = 1 + rank % 2
        late = own + 5 * (rank == odd)
        names = [{"round": 4, "parameters": bytes([0, late])}]
        told = weights(lambda n, a=own, b=late: b if n >= 4 else a, parameter_digests=names)
        send(story, rank, of_two_stages(rank), told)
    assert story.end().blames() == ([("replica_drift", 1, [3])] if odd else [])
    assert not odd or story.only["cause"]["tensor"] == "stage1.weight"


@pytest.mark.parametrize("odd", [None, 4])
def test_so_are_its_slices(odd):
    story = Story(6)
    for rank in range(6):
        digest = {"round": 47, "parameters": [0], "values": [rank % 2 + 5 * (rank == odd)]}
        send(story, rank, of_two_stages(rank), idle(48, 0, slice_digests=[digest]))
    assert story.end().blames() == ([("replica_drift", None, [4])] if odd else [])


@pytest.mark.parametrize(
    ("differs_in", "collectives", "is_drift"),
    [((6, 7), 0, True), ((1, 2, 3, 4, 5, 6, 7), 0, False), ((4, 5), 0, False), ((6, 7), 1, False)],
    ids=["parted", "never shown", "rejoined", "out of step"],
)
def test_ranks_that_only_the_script_keeps_equal(differs_in, collectives, is_drift):
    story = Story(3)
    for rank in range(3):
        odd = differs_in if rank == 2 else ()
        told = weights(lambda n, odd=odd: 1 + n + 50 * (n in odd), collectives * (rank == 2))
        send(story, rank, {"equal_if_shown": True}, told)
    assert story.end().blames() == ([("replica_drift", 2, [2])] if is_drift else [])
    assert len(story.shown) == is_drift


@pytest.mark.parametrize(("values", "origins"), [([1, 1, 2, 2], []), ([1, 1, 1, 1], [0, 1, 2, 3])])
def test_the_parts_of_one_replica_may_share_its_batches(values, origins):
    story = Story(4)
    for rank, value in enumerate(values):
        told = idle(4, 0, batch_digests=[{"value": value}])
        send(story, rank, {"replica": rank // 2, "part": rank % 2}, told)
    assert story.end().blames() == ([("duplicate_data", 0, origins)] if origins else [])
    assert not origins or "2 ranks do the work of 1" in story.only["evidence"]["why"]


def test_an_incident_says_where_its_origin_sits():
    story = send(Story(6), 3, of_two_stages(3), origin(2)).end()
    position = {"rank": 3, "replica": 1, "shard": None, "part": None, "stages": [1]}
    assert story.only["origin_positions"] == [position]
    assert "rank 3 is replica 1, stage 1" in explain(story.only, 100).plain
    kept, loaded = story.attempt.facts.members[3], Member("", "", b"")
    loaded.note_batch(Batch.FromString(dump_member(kept)))
    assert loaded.models == kept.models
