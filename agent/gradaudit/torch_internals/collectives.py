"""PyTorch's Flight Recorder, and what process groups and torchrun know and do not offer."""

import contextlib
import pickle
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_torch: Any = torch
_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")
_HIDING = threading.Lock()

# The methods of a process group that start a collective, by the name that its callers know.
COLLECTIVES = {
    "allreduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "barrier": "barrier",
    "gather": "gather",
    "scatter": "scatter",
    **dict.fromkeys(("allgather", "all_gather_single", "_allgather_base"), "all_gather"),
    **dict.fromkeys(
        ("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"), "reduce_scatter"
    ),
    **dict.fromkeys(("alltoall", "all_to_all_single", "alltoall_base"), "all_to_all"),
}
# The functions in these files that call a group's back end, each with the name that users know.
_CALLING_FILES = ("torch/distributed/distributed_c10d.py", "torch/distributed/utils.py")
_CALLS = {
    **{name: name for name in COLLECTIVES.values()},
    **dict.fromkeys(("all_gather_single", "all_gather_into_tensor"), "all_gather"),
    **dict.fromkeys(("reduce_scatter_single", "reduce_scatter_tensor"), "reduce_scatter"),
    "all_to_all_single": "all_to_all",
    "isend": "send",
    "irecv": "recv",
    # DDP's constructor.
    "_verify_param_shape_across_processes": "all_gather",
    "_sync_params_and_buffers": "broadcast",
}


def _dumps(with_entries: bool) -> list[dict[str, Any]]:
    functions = (getattr(_torch._C._distributed_c10d, name, None) for name in _DUMPS)
    return [pickle.loads(each(with_entries, with_entries, False)) for each in functions if each]


@contextlib.contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """To read stacks, the recorder asks for `torch._inductor`, which imports the whole compiler.

    If the script imports it meanwhile, one of the two threads gets half a module, and fails.
    """
    names, reader = vars(torch), threading.get_ident()
    if "_inductor" in names or "__getattr__" not in names:
        yield
        return
    with _HIDING:
        lazily = names["__getattr__"]

        def all_but_inductor(name: str) -> Any:
            if name == "_inductor" and threading.get_ident() == reader:
                raise AttributeError(name)
            return lazily(name)

        names["__getattr__"] = all_but_inductor
        try:
            yield
        finally:
            names["__getattr__"] = lazily


def recorder_status() -> object:
    """It changes whenever a collective is issued or completes, and is cheap to ask for."""
    return [each.get("pg_status") for each in _dumps(with_entries=False)]


def recorded_collectives() -> list[dict[str, Any]]:
    """Oldest first. It takes tens of milliseconds."""
    with _without_importing_inductor():
        dumps = _dumps(with_entries=True)
    entries = [entry for each in dumps for entry in each.get("entries", ())]
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def collectives_so_far(group: Any) -> int:
    """Those that C++ issued count too. Under Gloo, so do `send` and `recv`."""
    count: int = group._get_sequence_number_for_group()
    return count


def collectives_in_all_groups() -> int:
    total = 0
    for group in _torch.distributed.distributed_c10d._world.pg_names:
        with contextlib.suppress(RuntimeError):  # Only some back ends keep a count.
            total += collectives_so_far(group)
    return total


def group_ranks(name: str) -> list[int] | None:
    """The global ranks of a group, by their place in it."""
    world = _torch.distributed.distributed_c10d._world
    for group, known in list(world.pg_names.items()):
        if known == name:
            return list(world.pg_group_ranks.get(group, ())) or None
    return None


def group_timeouts() -> dict[str, float]:
    """In seconds, by the group's name."""
    timeouts = {}
    for group, name in list(_torch.distributed.distributed_c10d._world.pg_names.items()):
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):  # Another back end.
            backends = map(group._get_backend, group._device_types)
            timeouts[name] = min(each.options._timeout.total_seconds() for each in backends)
    return timeouts


def ended_ranks(launcher: Any) -> dict[int, int]:
    """The exit status of each process of torchrun's that has ended, by its pid."""
    processes = [each.proc for each in getattr(launcher, "subprocess_handlers", {}).values()]
    return {each.pid: each.returncode for each in processes if each.returncode is not None}


class Call(NamedTuple):
    """A call of `torch.distributed` that has not returned."""

    op: str
    group: str
    # By its place in the group, for a `send` or a `recv`.
    peer: int | None
    # Equal for two looks at the same call.
    identity: object


def call_under_way(thread: int) -> Call | None:
    """The collective or transfer that a thread is inside of, from its stack."""
    frame = sys._current_frames().get(thread)
    while frame is not None and not frame.f_code.co_filename.endswith(_CALLING_FILES):
        frame = frame.f_back
    if frame is None or (op := _CALLS.get(frame.f_code.co_name)) is None:
        return None
    variables = frame.f_locals
    group = variables.get("group") or variables.get("process_group")
    if (group := group or _torch.distributed.group.WORLD) is None:
        return None
    try:
        identity = (id(frame), frame.f_lasti, collectives_so_far(group))
    except (
        AttributeError,
        RuntimeError,
    ):  # This rank is no member, or the back end does not count.
        return None
    peer = variables.get("group_dst" if op == "send" else "group_src")
    return Call(op, group.group_name, peer if op in ("send", "recv") else None, identity)
