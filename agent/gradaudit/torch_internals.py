"""Every use of torch's private API, and the check that this release of torch has it.

A feature whose names are missing is switched off with a message. The job is never at stake.
"""

import bisect
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_torch: Any = torch
_C: Any = torch._C
GradBucket: TypeAlias = Any
_DDP = "nn.parallel.DistributedDataParallel"

WATCH = "checking gradients"
REPLAY = "naming the operation and line"
DEEP = "deep audits"
_NEEDS = {
    WATCH: (
        "distributed._register_comm_hook",
        "distributed._register_builtin_comm_hook",
        "distributed.distributed_c10d._get_default_store",
        "nn.parallel.distributed._DDPJoinHook.main_hook",
        f"{_DDP}._pre_forward",
        f"{_DDP}._sync_buffers",
        f"{_DDP}._match_all_reduce_for_bwd_pass",
        "_foreach_norm",
        "jit._builtins._register_builtin",
        "_C._are_functorch_transforms_active",
        "_C._get_tracing_state",
        "autograd.Variable._execution_engine.queue_callback",
        "_C._current_graph_task_id",
        "_C._dynamo.eval_frame.set_code_exec_strategy",
        "_C._dynamo.eval_frame._FrameExecStrategy",
    ),
    REPLAY: (
        f"{_DDP}._run_ddp_forward",
        "autograd._get_sequence_nr",
        "autograd.graph._engine_run_backward",
        "_C._current_autograd_node",
        "_C._len_torch_function_stack",
        "_C._pop_torch_function_stack",
        "_C._push_on_torch_function_stack",
        "_C._autograd._unsafe_set_version_counter",
        "_C._distributed_c10d._create_work_from_future",
        "UntypedStorage._weak_ref",
    ),
    DEEP: ("_C._autograd.SavedTensor.register_hooks",),
}

# Private functions that the agent wraps, as paths below `torch`.
REGISTER_HOOK = "distributed._register_comm_hook"
REGISTER_BUILTIN_HOOK = "distributed._register_builtin_comm_hook"
BEFORE_FORWARD = f"{_DDP}._pre_forward"
SYNC_BUFFERS = f"{_DDP}._sync_buffers"
JOINED_REDUCTION = f"{_DDP}._match_all_reduce_for_bwd_pass"
JOINED_ITERATION = "nn.parallel.distributed._DDPJoinHook.main_hook"
JOIN_END = "nn.parallel.distributed._DDPJoinHook.post_hook"
NEXT_BATCH = "utils.data.dataloader._BaseDataLoaderIter.__next__"
FSDP_REDUCE = "distributed.fsdp._fully_shard._fsdp_param_group.foreach_reduce"


def resolve(path: str) -> Any:
    found, name = torch, "torch"
    for part in filter(None, path.split(".")):
        # A module that is being imported is not yet an attribute of its package.
        name = f"{name}.{part}"
        found = (
            getattr(found, part)
            if hasattr(found, part) or name not in sys.modules
            else sys.modules[name]
        )
    return found


@functools.cache
def has(feature: str) -> bool:
    try:
        for path in _NEEDS[feature]:
            resolve(path)
    except AttributeError:
        return False
    return feature != DEEP or has(REPLAY)


def missing_features() -> list[str]:
    return [feature for feature in _NEEDS if not has(feature)]


# Tensors


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, value: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (value,))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share memory, and 0 for one that has none of its own."""
    if tensor.is_sparse:
        tensor = tensor._values()
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError, ValueError):
        return 0


def reserve_storage_key(tensor: Tensor) -> object:
    """While the result lives, no other storage gets this key. The memory itself may be freed."""
    return StorageWeakRef((tensor._values() if tensor.is_sparse else tensor).untyped_storage())


def norms(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def scale_of(scaler: Any) -> Tensor | None:
    """The scale as a device tensor. `get_scale` would wait for the device."""
    scale: Tensor | None = getattr(scaler, "_scale", None)
    return scale


# The autograd graph


def next_node_number() -> int:
    return int(_torch.autograd._get_sequence_nr())


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def running_node() -> Node | None:
    node: Node | None = _C._current_autograd_node()
    return node


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    _torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_engine_call(code: CodeType) -> bool:
    return code.co_name == "_engine_run_backward"


class SavedTensor(NamedTuple):
    name: str
    tensor: Tensor


@functools.cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    prefix = "_raw_saved_"
    return tuple(name.removeprefix(prefix) for name in dir(node_type) if name.startswith(prefix))


def saved_tensors(node: Node) -> list[SavedTensor]:
    """What the node still holds, stale or not. Tensors that a hook has packed are left out."""
    if not has_raw_saved_tensors():
        return _saved_tensors_by_unpacking(node)
    found = []
    for name in _saved_names(type(node)):
        try:
            raw = getattr(node, f"_raw_saved_{name}")
            for each in raw if isinstance(raw, tuple) else (raw,):
                tensor = None if each is None or each.unpack_hook else each.data
                if tensor is not None:
                    found.append(SavedTensor(name, tensor))
        except RuntimeError:  # Freed already.
            continue
    return found


@functools.cache
def has_raw_saved_tensors() -> bool:
    """Older releases show a saved tensor only by unpacking it."""
    return all(hasattr(_C._autograd.SavedTensor, name) for name in ("data", "unpack_hook"))


# From which node number on how many saving hooks were active. Unpacking would run them.
_hook_depths = [(0, 0)]


def note_saving_hooks(change: int, *_call: Any) -> None:
    number, (last, depth) = next_node_number(), _hook_depths[-1]
    if number >= last:  # A device's autograd thread has numbers of its own.
        _hook_depths.append((number, depth + change))
    if len(_hook_depths) > 100_000:
        _hook_depths[:50_000] = [(0, 1)]


def _saved_tensors_by_unpacking(node: Node) -> list[SavedTensor]:
    names = _saved_names(type(node))
    if not names or _hook_depths[bisect.bisect(_hook_depths, (node_number(node), math.inf)) - 1][1]:
        return []
    found = []
    for name in names:
        try:
            value = _unpack(node, name)
        except RuntimeError as error:
            value = _stale_tensors(node, name, error) if "inplace" in str(error) else ()
        tensors = value if isinstance(value, tuple) else (value,)
        found += [SavedTensor(name, each.detach()) for each in tensors if each is not None]
    return found


def _stale_tensors(node: Node, name: str, error: RuntimeError) -> tuple[Tensor, ...]:
    """A pack hook is handed the tensor unchecked. Its unpack hook keeps the error that is due."""
    metadata: Any = node.metadata
    if (key := f"gradaudit {name}") not in metadata:
        tensors, text = metadata.setdefault(key, []), str(error)

        def unpack(_packed: None) -> Tensor:
            raise RuntimeError(text)

        raw = getattr(node, f"_raw_saved_{name}")
        for each in raw if isinstance(raw, tuple) else (raw,):
            with contextlib.suppress(RuntimeError, AttributeError):  # It saved None.
                each.register_hooks(lambda tensor: tensors.append(tensor.detach()), unpack)
    return tuple(metadata[key])


def _unpack(node: Node, name: str) -> Any:
    return getattr(node, "saved_tensors" if is_custom(node) else f"_saved_{name}")


def unpack_error(node: Node, name: str) -> str:
    """What PyTorch would raise on reading this saved tensor, or an empty string."""
    try:
        _unpack(node, name)
    except RuntimeError as error:
        return str(error)
    return ""


def is_custom(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_unread_statistic(node: Node, name: str) -> bool:
    """BatchNorm saves its running statistics, and reads them only in evaluation mode."""
    return name.startswith("running_") and bool(getattr(node, "_saved_training", False))


# Modes and the compiler


def set_function_mode(mode: TorchFunctionMode, on: bool) -> None:
    """Put `mode` under the script's modes, or take it out, so that theirs unwind as before."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    stack = [each for each in reversed(stack) if each is not mode]
    if on:  # `set_default_device` insists on the very bottom.
        device = getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None)
        stack.insert(int(device is not None), mode)
    for each in stack:
        _C._push_on_torch_function_stack(each)


def no_function_modes() -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = _C.DisableTorchFunction()
    return context


def in_transform() -> bool:
    """Under `torch.func` or a TorchScript trace, tensors are not what they seem."""
    return bool(_C._are_functorch_transforms_active() or _C._get_tracing_state())


def in_graph_capture() -> bool:
    """Reading a value on the host would invalidate the CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_scriptable(function: Callable[..., Any], op: str) -> None:
    _torch.jit._builtins._register_builtin(function, op)


def never_compile(function: Callable[..., Any], *, nor_callees: bool) -> None:
    """Keep Dynamo from compiling this frame. Importing Dynamo early can hang a job at exit."""
    frames = _C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if nor_callees else frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, callees)
    frames.set_code_exec_strategy(function.__code__, strategy)


def compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def has_compiled() -> bool:
    return compiler_loaded() and bool(_torch._dynamo.utils.counters["stats"]["unique_graphs"])


def is_compiler_frame(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper"


def compiled_inside(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped in this one."""
    return module._modules.get("_orig_mod")


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def plain_name(name: str) -> str:
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)


class Argument(NamedTuple):
    name: str
    written: bool
    only_written: bool


class OpFacts(NamedTuple):
    name: str
    arguments: tuple[Argument, ...]
    is_view: bool
    pointwise: bool
    collective: bool


@functools.cache
def op_facts(op: Any) -> OpFacts:
    schema = op._schema
    arguments = tuple(
        Argument(each.name, bool(each.alias_info and each.alias_info.is_write), each.is_out)
        for each in schema.arguments
    )
    aliases = [each.alias_info for each in schema.returns]
    return OpFacts(
        name=schema.name.partition("::")[2],
        arguments=arguments,
        is_view=bool(aliases) and all(alias and not alias.is_write for alias in aliases),
        pointwise=torch.Tag.pointwise in op.tags,
        collective="c10d" in op.namespace or op.namespace in ("_dtensor", "symm_mem"),
    )


# Modules

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def local_batch_norm(module: nn.SyncBatchNorm) -> Callable[[Tensor], Tensor]:
    return functools.partial(nn.modules.batchnorm._BatchNorm.forward, module)


# DDP and process groups


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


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


def finished_work(result: Any) -> Any:
    """What a c10d op returns beside its tensors."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


# FSDP2


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local_part(tensor: Any) -> Tensor:
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def sharded_parameter(fsdp_param: Any) -> Tensor:
    parameter: Tensor = fsdp_param.sharded_param
    return parameter


def _fsdp_states(root: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for module in root.modules():
        if get_state := getattr(type(module), "_get_fsdp_state", None):
            yield module, get_state(module)


def fsdp_params(root: nn.Module) -> Iterator[tuple[Any, torch.dtype | None]]:
    """FSDP's record of each parameter, with the dtype that forward uses."""
    for _, state in _fsdp_states(root):
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            for fsdp_param in group.fsdp_params:
                yield fsdp_param, state._mp_policy.param_dtype


def is_tensor_parallel(fsdp_param: Any) -> bool:
    return bool(fsdp_param.is_dtensor)


def replace_fsdp_hooks(
    root: nn.Module, before: Callable[[Any], Any], after: Callable[[Any], Any]
) -> None:
    """Give each module new hook tables, with `before(policy)` and `after(policy)` for FSDP's."""
    for module, state in _fsdp_states(root):
        for table, handle, make in (
            ("_forward_pre_hooks", state._pre_forward_hook_handle, before),
            ("_forward_hooks", state._post_forward_hook_handle, after),
        ):
            ids = {each.id for each in getattr(handle, "handles", (handle,))}
            hooks = vars(module)[table]
            vars(module)[table] = type(hooks)(
                (key, make(state._mp_policy) if key in ids else hook) for key, hook in hooks.items()
            )


def is_sharded(module: object) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def class_before_sharding(value: object) -> type:
    """`fully_shard` gives a module a new class, derived from its own."""
    return type(value).__bases__[-1] if is_sharded(value) else type(value)
