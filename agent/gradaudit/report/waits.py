"""The collective that this rank has issued and that has not completed.

Under NCCL the call returns at once and the host blocks at some later read, so where the training
thread stands says nothing. The Flight Recorder knows, at no cost to a step. The exception is a
group's first call, which waits for all its ranks to connect before it is recorded.
"""

import math
import re
import time
from typing import Any, NamedTuple

from gradaudit import sites
from gradaudit.ranks.collectives import COLLECTIVES, Transfer
from gradaudit.torch_internals import collectives as internals
from gradaudit.torch_internals.distributed import rank_and_world_size
from gradaudit_protos.v1.ingest_pb2 import Collective, Group, Wait

# Peers may have stopped a few collectives apart, so these are compared as well.
_EARLIER = 4
_PASSING_SECONDS = 2.0
# In these, the input has one size and dtype on all ranks.
_MATCHING = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")
_OPS = {"all_reduce_barrier": "barrier", "allreduce_coalesced": "all_reduce_coalesced"}
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")

Entry = dict[str, Any]


class Pending(NamedTuple):
    since: float
    # Seconds after which its group gives up.
    timeout: float
    wait: Wait


class Waits:
    """For the reporter's thread. It reads the whole record only while nothing moves."""

    def __init__(self) -> None:
        self._status: object = None
        self._read = False
        self._pending: Pending | None = None
        # The call that the thread was last seen in, and since when.
        self._call: tuple[internals.Call, float] | None = None

    def has_peers(self) -> bool:
        return rank_and_world_size()[1] > 1

    def shortest_timeout(self) -> float:
        return min(internals.group_timeouts().values(), default=math.inf)

    def group(self, name: str) -> Group | None:
        ranks = internals.group_ranks(name)
        return describe_group(name, ranks) if ranks else None

    def pending(self, thread: int) -> Pending | None:
        if blocked := COLLECTIVES.blocked.get(thread):
            return _transfer(*blocked)
        if (status := internals.recorder_status()) != self._status:
            self._status, self._read = status, False
            # Others may come and go beside one that hangs. A young one was only passing.
            if self._pending and time.monotonic() - self._pending.since > _PASSING_SECONDS:
                self._look()
            else:
                self._pending = None
        elif not self._read or self._pending is not None:
            self._look()
        unrecorded = self._unrecorded(thread)
        return self._pending or unrecorded

    def _unrecorded(self, thread: int) -> Pending | None:
        """A call that the thread was already in at the last look."""
        call, known = internals.call_under_way(thread), self._call
        if call is None or known is None or known[0] != call:
            self._call = call and (call, time.monotonic())
            return None
        pending = _transfer(Transfer(call.op, call.group, call.peer), known[1])
        return pending and pending._replace(timeout=math.inf)  # No watchdog knows of it yet.

    def _look(self) -> None:
        known, found, self._read = self._pending, _oldest_pending(), True
        same = known and found and known.wait == found.wait
        self._pending = known if same else found


def _oldest_pending() -> Pending | None:
    entries = internals.recorded_collectives()
    finished = {_launch(each) for each in entries if _is_over(each) and _closes_a_batch(each)}
    open_ones = [each for each in entries if not _is_over(each) and _launch(each) not in finished]
    if not open_ones:
        return None
    oldest = open_ones[0]
    name = oldest["process_group"][0]
    if (ranks := internals.group_ranks(name)) is None:  # The script has destroyed the group.
        return None
    since = time.monotonic() - max(0.0, time.time() - oldest["time_created_ns"] / 1e9)
    if _TRANSFER.search(oldest["profiling_name"]):
        return _transfers([each for each in open_ones if _launch(each) == _launch(oldest)], since)
    alike = [each for each in entries if each["process_group"][0] == name and not each["is_p2p"]]
    last = oldest["collective_seq_id"]
    earlier = [each for each in alike if last - _EARLIER <= each["collective_seq_id"] < last]
    wait = Wait(groups=[describe_group(name, ranks)], collectives=map(_describe, earlier))
    wait.collectives.append(_describe(oldest))
    return Pending(since, oldest.get("timeout_ms", math.inf) / 1000, wait)


def _is_over(entry: Entry) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _closes_a_batch(entry: Entry) -> bool:
    """NCCL records each call that it coalesces, and then updates only this last entry."""
    return bool(entry["profiling_name"].endswith("coalesced"))


def _launch(entry: Entry) -> object:
    """Equal for the entries of one coalesced batch, and for no others."""
    counter = "p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"
    backend = entry["profiling_name"].partition(":")[0]
    return backend, entry["process_group"][0], counter, entry[counter]


def _transfers(batch: list[Entry], since: float) -> Pending | None:
    """Of several that were launched together, any may be the one that hangs."""
    name, matches = (
        batch[0]["process_group"][0],
        (_TRANSFER.search(e["profiling_name"]) for e in batch),
    )
    parts = {Transfer(match[1], name, int(match[2])) for match in matches if match}
    if len(parts) == 1:
        return _transfer(parts.pop(), since)
    if pending := _transfer(Transfer("batch_isend_irecv", name, None), since):
        ranks = internals.group_ranks(name) or []
        peers = (
            ranks[each.peer] for each in parts if each.peer is not None and each.peer < len(ranks)
        )
        pending.wait.groups[0].ranks[:] = sorted(set(peers))
    return pending


def _transfer(transfer: Transfer, since: float) -> Pending | None:
    if (ranks := internals.group_ranks(transfer.group)) is None:
        return None
    known = transfer.peer is not None and transfer.peer < len(ranks)
    peer = ranks[transfer.peer or 0] if known else None
    wait = Wait(
        groups=[describe_group(transfer.group, ranks)],
        collectives=[Collective(group=transfer.group, op=transfer.op, peer=peer)],
    )
    return Pending(since, internals.group_timeouts().get(transfer.group, math.inf), wait)


def describe_group(name: str, ranks: list[int]) -> Group:
    return Group(name=name, ranks=() if len(ranks) == rank_and_world_size()[1] else ranks)


def _describe(entry: Entry) -> Collective:
    op = entry["profiling_name"].partition(":")[2].strip("_").removesuffix("_base")
    collective = Collective(
        group=entry["process_group"][0], number=entry["collective_seq_id"], op=_OPS.get(op, op)
    )
    if collective.op in _MATCHING and entry["input_sizes"] and entry.get("input_dtypes"):
        collective.values = math.prod(entry["input_sizes"][0])
        collective.dtype = entry["input_dtypes"][0]
    owners = ((each, sites.owner_of(each["filename"])) for each in entry.get("frames", ()))
    stack = tuple(
        sites.Line(each["filename"], each["line"], each["name"], owner == "library")
        for each, owner in owners
        if owner != "hidden"
    )
    if site := sites.to_site(sites.user_line(stack)):
        collective.site.CopyFrom(site)
    return collective
