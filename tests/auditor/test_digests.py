"""Shared batches, and drift in the moving slice of the weights."""

import pytest

from auditor.reports import idle
from auditor.story import Story
from gradaudit_auditor.correlate.observations import Observations
from gradaudit_protos.v1.ingest_pb2 import Model


def batches(story, values, norms=None, round=0, **fields):
    for rank, value in enumerate(values):
        digest = {"round": round, "step": round, "value": value, "norm": norms and norms[rank]}
        story.send(rank, idle(round + 4, 0, batch_digests=[digest], **fields))
    return story


@pytest.mark.parametrize(
    ("values", "norms", "origins"),
    [
        ([1, 1, 1, 1], [2.0, 2.0, 2.0001, 2.0], [0, 1, 2, 3]),
        ([1, 2, 1, 3], None, [0, 2]),
        ([1, 2, 3, 4], None, None),
        ([1, 1, 1, 1], [2.0, 2.5, 3.0, 2.2], None),
    ],
)
def test_the_ranks_that_share_batches_are_one_incident(values, norms, origins):
    story = batches(batches(Story(4), values, norms), values, norms, round=16)
    assert story.blames() == ([("duplicate_data", 0, origins)] if origins else [])


def test_sharing_that_began_between_two_looks_has_no_step():
    story = batches(batches(Story(2), [1, 2]), [3, 3], round=16)
    assert story.blames() == [("duplicate_data", None, [0, 1])]


def test_shared_noise_is_fine_while_a_critic_reads_each_rank_s_own_data():
    story = Story(2)
    story.attempt.facts.add_model(Model(key="critic"))
    batches(batches(story, [1, 1]), [2, 3], model="critic").end()
    assert story.shown == set()


def test_nodes_that_have_only_their_own_ranks_are_compared_later():
    nodes = [Story(2, node_only=True) for _ in range(2)]
    for rank, node in enumerate(nodes):
        node.send(rank, idle(4, 0, batch_digests=[{"value": 7}])).end()
    merged = Observations()
    for node in nodes:
        merged.load("batches", "net", 0, node.attempt.facts.observations.dump("batches", "net", 0))
    assert [each[:2] for each in merged.batches["net", 0].digests] == [(0, 7), (1, 7)]


@pytest.mark.parametrize("custom", [False, True])
def test_a_slice_that_differs_names_the_rank_and_the_parameter_and_no_step(custom):
    story = Story()
    story.job.model.custom_reduction = custom
    for rank in range(3):
        digest = {"round": 47, "parameters": [1, 2], "values": [5, 6 + (rank == 1)]}
        story.send(rank, idle(48, 0, slice_digests=[digest]))
    assert story.blames() == ([] if custom else [("replica_drift", None, [1])])
    assert custom or story.only["cause"]["tensor"] == "head.weight"
