"""DDP and process groups."""

import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

_torch: Any = torch
_THIS_THREAD = threading.local()
_C: Any = torch._C

GradBucket: TypeAlias = Any


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if has_process_group() else (0, 1)


def is_one_of_several_ranks() -> bool:
    announced = os.environ.get("WORLD_SIZE", "1").strip()
    return rank_and_world_size()[1] > 1 or (announced.isdecimal() and int(announced) > 1)


def awaits_its_peers() -> bool:
    """A launcher has announced several ranks, and no process group joins them."""
    return is_one_of_several_ranks() and rank_and_world_size()[1] == 1


def default_store() -> Any:
    own = getattr(_THIS_THREAD, "store", None)
    return dist.distributed_c10d._get_default_store() if own is None else own


def connect_this_thread_to_the_store() -> None:
    """A connection serves one call at a time, and `new_group` holds the job's while it waits."""
    if not hasattr(_THIS_THREAD, "store"):
        _THIS_THREAD.store = default_store().clone()


def register_comm_hook(
    ddp: DistributedDataParallel, hook: Callable[..., Any], state: Any = None
) -> None:
    """Take the hook slot without the public method, whose record of it breaks `torch.save`."""
    _torch.distributed._register_comm_hook(ddp.reducer, state, hook)


def builtin_hook(kind: Any) -> Callable[..., Any]:
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    compress = kind == _torch.distributed.BuiltinCommHookType.FP16_COMPRESS
    return default_hooks.fp16_compress_hook if compress else default_hooks.allreduce_hook


def script_hooks(ddp: DistributedDataParallel) -> list[Callable[..., Any]]:
    return [hook for hook, _ in ddp._comm_hooks]


def has_settled(ddp: DistributedDataParallel) -> bool:
    """Whether a forward begins with no collective, other than that of the buffers."""
    rebuilds = ddp.static_graph or not ddp.find_unused_parameters
    return (ddp._has_rebuilt_buckets or not rebuilds) and not ddp._join_config.enable


def uses_python_reducer(ddp: DistributedDataParallel) -> bool:
    return bool(getattr(ddp, "_use_python_reducer", False))


def divides_by_active_ranks(ddp: DistributedDataParallel) -> bool:
    return not getattr(ddp, "_divide_by_initial_world_size", True)


def delayed_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    return list(getattr(ddp, "_delay_all_reduce_params", ()))


def updates_in_backward(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def forward_without_reducer(ddp: DistributedDataParallel, args: Any, kwargs: Any) -> Any:
    utils = _torch.distributed.utils
    if ddp.device_ids:
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        (args,), (kwargs,) = utils._to_kwargs(args, kwargs, device, False)
    return ddp._run_ddp_forward(*args, **kwargs)


def group_rank(boxed_group: Any) -> int:
    """This rank's place in the group that a c10d op was given."""
    return int(_C._distributed_c10d.ProcessGroup.unbox(boxed_group).rank())


def finished_work(result: Any) -> Any:
    """What a c10d op returns beside its tensors."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def name_of_group(group: Any) -> str:
    """A functional collective is given either the group or its name."""
    return str(getattr(group, "group_name", group))


def gloo_group(prefix: str, rank: int, size: int, timeout: timedelta) -> Any:
    """One that c10d does not know of. Its connections close when it is freed."""
    store = _torch.distributed.PrefixStore(prefix, default_store())
    return _torch.distributed.ProcessGroupGloo(store, rank, size, timeout)


def gather_on(gloo: Any, parts: list[Tensor], own: Tensor, timeout: timedelta) -> None:
    options = _C._distributed_c10d.AllgatherOptions()
    options.timeout = timeout
    gloo.allgather([parts], [own], options).wait()
