"""Waits in the script's own collectives, mismatches, and ranks that die."""

import signal

import pytest

from auditor.reports import finding, idle, site, waiter
from auditor.story import Story
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED

BUCKET = {"group": "0", "number": 9, "op": "all_reduce", "values": 40, "site": site(10)}
BARRIER = {"group": "0", "number": 9, "op": "barrier", "site": site(20)}


def waits(story, rank, call, seconds=10, **wait):
    said = waiter(6, seconds, wait={"collectives": [call], **wait})
    return story.send(rank, said, idle(6, seconds, in_collective=True))


def left(story, rank, *calls, **remains):
    said = finding(
        "rank_stall",
        0,
        id="remains",
        model="",
        step=6,
        role=ROLE_RECEIVED,
        evidence={"collective_failed": True},
        wait={"collectives": calls},
        remains=remains,
    )
    return story.send(rank, said)


@pytest.mark.parametrize(
    "odd", [BARRIER, BUCKET | {"values": 4, "site": site(20)}, BARRIER | {"group": "1"}]
)
def test_the_rank_that_differs_from_the_majority_is_named_with_both_lines(odd):
    story = Story().send(1, idle(6, 0)).send(2, idle(6, 0))
    waits(waits(waits(story, 0, BUCKET), 1, odd), 2, BUCKET).wait(60)
    assert story.blames() == [("collective_mismatch", 6, [1])]
    assert story.only["cause"]["site"]["line"] == 20
    assert [note[-12:] for note in story.only["evidence"]["notes"]] == [
        "train.py:10.",
        "train.py:20.",
    ]
    assert len(story.shown) == 1


def test_two_ranks_have_no_majority():
    story = waits(waits(Story(2), 0, BUCKET), 1, BARRIER)
    assert story.blames() == [("collective_mismatch", 6, [])]
    assert story.only["cause"]["site"] is None


def test_ignore_leaves_the_stall():
    story = waits(waits(Story(2, ignores_mismatch=True), 0, BUCKET), 1, BARRIER).wait(5)
    assert story.blames() == [("rank_stall", 6, [])]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (BUCKET, BARRIER | {"number": 10}),
        ({"group": "0", "op": "send", "peer": 1}, {"group": "0", "op": "recv", "peer": 0}),
    ],
)
def test_calls_that_match_and_hang_blame_nobody(first, second):
    story = waits(waits(Story(2), 0, first), 1, second).wait(5)
    assert story.blames() == [("rank_stall", 6, [])]


@pytest.mark.parametrize(
    ("call", "kind"), [(BARRIER, "rank_stall"), (BUCKET | {"values": 1}, "collective_mismatch")]
)
def test_a_skipped_backward_is_no_mismatch_but_a_logged_loss_is(call, kind):
    story = waits(waits(Story(), 0, BUCKET, by_wrapper=True), 2, BUCKET, by_wrapper=True)
    assert waits(story, 1, call, skipped_backward_step=6).blames() == [(kind, 6, [1])]


def test_only_the_group_s_own_ranks_are_blamed_and_before_its_timeout():
    story = Story(stall_seconds=300)
    story.send(0, idle(6, 14, stack=[site(30)])).send(1, idle(6, 14, stack=[site(40)]))
    waits(story, 2, BARRIER, 14, groups=[{"name": "0", "ranks": [1, 2]}], limit_seconds=14)
    assert story.blames() == [("rank_stall", 6, [1])]
    assert story.only["cause"]["site"]["line"] == 40


def test_an_abort_is_not_held_against_the_rank_that_suffered_it():
    story = Story(job={"backend": "gloo"})
    left(story, 0, BUCKET, exit_status=-signal.SIGABRT)
    left(left(story, 1, BUCKET | {"values": 99}, failure="connection"), 2, BUCKET)
    assert story.end(exit_status=1).blames() == [("collective_mismatch", 6, [1])]


@pytest.mark.parametrize(
    ("dead", "peer", "words"),
    [
        ({"exit_status": -signal.SIGKILL}, {}, "was killed by SIGKILL"),
        ({"exception": "KeyError"}, {"failure": "connection"}, "raised KeyError"),
        ({"exit_status": 0}, {"failure": "connection"}, "exited with status 0"),
        ({"exception": "KeyError"}, {}, None),
        ({"exit_status": 1}, {"failure": "timeout"}, None),
        ({"exit_status": -signal.SIGABRT}, {}, None),
    ],
)
def test_a_death_is_named_only_as_the_cause(dead, peer, words):
    story = left(left(Story(2, job={"backend": "nccl"}), 1, BUCKET, **dead), 0, BUCKET, **peer)
    said = [(each["origin_ranks"], each["summary"]) for each in story.end(exit_status=1).incidents]
    assert said == ([([1], f"the other ranks lost rank 1, which {words}")] if words else [])


def test_waits_that_seem_to_end_as_nccl_aborts_them_belong_to_the_mismatch():
    story = Story()
    for rank, call in enumerate((BARRIER, BUCKET, BUCKET)):
        waits(story, rank, call).wait(5)
    for rank, call in enumerate((BARRIER, BUCKET, BUCKET)):
        story.send(rank, waiter(6, revision=2, resolved=True, wait={"collectives": [call]}))
        left(story, rank, call, exit_status=-signal.SIGABRT, model="net", round=6)
    assert story.end(exit_status=1).blames() == [("collective_mismatch", 6, [0])]


def test_batches_of_transfers_that_wait_for_a_late_stage_are_no_mismatch():
    story, batch = Story(), {"group": "0", "op": "batch_isend_irecv"}
    for rank, peers in enumerate(([1], [0, 2])):
        waits(story, rank, batch, groups=[{"name": "0", "ranks": peers}])
    assert story.send(2, idle(6, 10, stack=[site(40)])).wait(5).blames() == [("rank_stall", 6, [2])]
