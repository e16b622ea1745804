"""What a rank says that it waits in, given records such as NCCL leaves."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from gradaudit.ranks.peers import PeerState
from gradaudit.report import stalls as stalls_module
from gradaudit.report.progress import ModelProgress
from gradaudit.report.stalls import Stalls
from gradaudit.report.waits import Waits
from gradaudit.torch_internals import collectives as internals
from gradaudit_protos.v1.ingest_pb2 import Model


def entry(name: str, *, over: bool = False, collective: int = 0, transfer: int = 0) -> dict:
    return {
        "process_group": ("0", "default_pg"),
        "profiling_name": f"nccl:{name}",
        "time_created_ns": time.time_ns(),
        "retired": over,
        "state": "completed" if over else "scheduled",
        "is_p2p": bool(transfer),
        "collective_seq_id": collective,
        "p2p_seq_id": transfer,
        "input_sizes": [],
        "timeout_ms": 60_000,
    }


def batch(*, over: bool, collective: int = 0, transfer: int = 1) -> list[dict]:
    """As PyTorch's own tests have it, only the last entry of a batch is ever updated."""
    ids = {"collective": collective, "transfer": transfer}
    return [
        entry("send 1->0", **ids),
        entry("recv 1<-3", **ids),
        entry("coalesced", over=over, **ids),
    ]


@pytest.fixture
def record(monkeypatch) -> list[dict]:
    entries: list[dict] = []
    monkeypatch.setattr(internals, "recorded_collectives", lambda: entries)
    monkeypatch.setattr(internals, "recorder_status", lambda: None)
    monkeypatch.setattr(internals, "group_ranks", lambda _name: [0, 1, 2, 3])
    monkeypatch.setattr(Waits, "has_peers", lambda _self: True)
    return entries


@pytest.fixture
def clock(monkeypatch) -> SimpleNamespace:
    """The time as `Stalls` reads it."""
    fake = SimpleNamespace(now=time.monotonic())
    fake.monotonic = lambda: fake.now
    monkeypatch.setattr(stalls_module, "time", fake)
    return fake


def waited_in() -> tuple[str, list[int]] | None:
    pending = Waits().pending(0)
    return pending and (pending.wait.collectives[-1].op, list(pending.wait.groups[0].ranks))


def test_the_parts_of_a_batch_are_over_when_its_closing_entry_is(record):
    record += batch(over=True)
    record += [
        entry("_broadcast_oop", collective=1),
        entry("ALLGATHER_coalesced", over=True, collective=1),
    ]
    assert waited_in() is None
    record += batch(over=False, collective=1, transfer=2)
    assert waited_in() == ("batch_isend_irecv", [0, 3])


def test_a_finished_batch_does_not_hide_a_collective_that_hangs(record):
    record += [entry("all_reduce", collective=5), *batch(over=True, collective=5)]
    assert waited_in() == ("all_reduce", [0, 1, 2, 3])


def test_a_first_call_that_blocks_before_it_is_recorded_is_a_wait(group_of_one):
    waits, seen, caller = Waits(), [], threading.get_ident()

    class Connecting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            look = threading.Thread(target=lambda: seen.extend(waits.pending(caller) for _ in "12"))
            look.start()
            look.join()
            return func(*args, **(kwargs or {}))

    value = torch.ones(1)
    for _ in range(2):
        with Connecting():
            dist.all_reduce(value)
    assert [each and each.wait.collectives[-1].op for each in seen] == [None, "all_reduce"] * 2
    assert waits.pending(caller) is None


@pytest.mark.parametrize(("seconds", "resolved"), [(20, True), (120, False)])
def test_a_wait_ends_with_its_true_length_and_has_failed_if_it_outlasted_the_timeout(
    record, clock, seconds, resolved
):
    published, progress = [], ModelProgress(Model(key="model"), PeerState())
    stalls = Stalls(5, published.append, waits=Waits())
    record.append(entry("all_reduce_barrier", collective=9))
    for _ in range(seconds):
        clock.now += 1
        stalls.check([progress], 0)
    record[0]["state"] = "completed"  # So it reads after NCCL's watchdog has aborted it, too.
    clock.now += 0.2
    stalls.check([progress], 0)
    assert len(published) == 2
    assert published[-1].evidence.waited_seconds == pytest.approx(seconds, abs=1)
    assert (published[-1].resolved, published[-1].evidence.collective_failed) == (
        resolved,
        not resolved,
    )
