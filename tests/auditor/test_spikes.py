"""Spikes that ranks have judged themselves, and the layers' history."""

import struct

from auditor.reports import progress, spike
from auditor.story import Story
from gradaudit_auditor.queries.layers import layer_documents
from gradaudit_protos.v1.ingest_pb2 import LayerHistory


def judged(story, round, norms, phase="", rows=()):
    for rank, norm in enumerate(norms):
        findings = [spike(round, norm)] if norm > 4 else []
        for finding in findings:
            finding.cause.rows[:] = rows
            if phase:
                finding.cause.phase = phase
        story.send(rank, *findings, progress([round], {round: norm}))
    return story


def test_a_small_spike_stands_unless_the_peers_were_as_high():
    assert judged(Story(), 40, (1, 5, 1)).blames() == [("gradient_spike", 40, [1])]
    assert judged(Story(), 40, (4, 5, 4)).end().incidents == []


def test_what_a_spikes_update_does_to_the_peers_is_the_same_incident():
    story = judged(judged(Story(), 40, (1, 1e4, 1), "input", [7]), 41, (90, 90, 90), "optimizer")
    assert (story.only["cause"]["rows"], story.only["count"]) == ([7], 2)


def test_other_rows_are_another_incident_and_the_same_rows_are_not():
    story = judged(Story(), 40, (1, 1e4, 1), "input", [7])
    judged(judged(story, 42, (1, 1e4, 1), "input", [9]), 140, (1e4, 1, 1), "input", [7])
    assert [(x["cause"]["rows"], x["count"]) for x in story.incidents] == [([7], 2), ([9], 1)]


def with_layers(numbers):
    report = progress([8])
    packed = struct.pack(f"<{len(numbers)}f", *numbers)
    report.layers.CopyFrom(LayerHistory(modules="abc", steps=[0, 4, 8], numbers=packed))
    return Story().send(0, report).attempt.facts.observations


def test_the_layer_that_moved_is_listed_first_and_what_is_unknown_is_null():
    known = with_layers([1] * 24 + [1, 1, 1, 1, 50, 1, 1, 1, 1, float("nan"), 1, 1])
    [key] = known.layers
    first, *_ = layer_documents(["one"], [("one", key[0], known.dump("layers", *key))])
    assert (first["module"], first["weight_norm"]) == ("b", [1, 1, 50])
    assert first["loss"] == [1, 1, None]


def test_a_history_of_the_wrong_length_is_dropped():
    assert with_layers([1] * 35).layers == {}
