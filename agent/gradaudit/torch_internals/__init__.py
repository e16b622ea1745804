"""Every use of torch's private API, by topic, and the check that this release of torch has it.

A feature whose names are missing is switched off with a message. The job is never at stake.
"""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

_DDP = "nn.parallel.DistributedDataParallel"
WATCH = "checking gradients"
REPLAY = "naming the operation and line"
DEEP = "deep audits"
DISTRIBUTED = "auditing several ranks"
ROWS = "naming the rows of the data set"
_NEEDS = {
    ROWS: (
        "utils.data.dataloader._BaseDataLoaderIter._next_index",
        "utils.data.dataloader._SingleProcessDataLoaderIter._next_data",
        "utils.data.dataloader._MultiProcessingDataLoaderIter._next_data",
        "utils.data.dataloader._MultiProcessingDataLoaderIter._process_data",
    ),
    WATCH: (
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
        "autograd._get_sequence_nr",
        "autograd.graph._engine_run_backward",
        "_C._current_autograd_node",
        "_C._EnableTorchFunction",
        "_C._is_any_autocast_enabled",
        "_C._get_function_stack_at",
        "_C._len_torch_function_stack",
        "_C._pop_torch_function_stack",
        "_C._push_on_torch_function_stack",
        "_C._autograd._unsafe_set_version_counter",
        "UntypedStorage._weak_ref",
    ),
    DISTRIBUTED: (
        "distributed._register_comm_hook",
        "distributed._register_builtin_comm_hook",
        "distributed.distributed_c10d._get_default_store",
        "nn.parallel.distributed._DDPJoinHook.main_hook",
        f"{_DDP}._pre_forward",
        f"{_DDP}._sync_buffers",
        f"{_DDP}._match_all_reduce_for_bwd_pass",
        f"{_DDP}._run_ddp_forward",
        "_C._distributed_c10d._create_work_from_future",
    ),
    DEEP: ("_C._autograd.SavedTensor.register_hooks",),
}


def resolve(path: str, module: ModuleType = torch) -> Any:
    found, name = module, module.__name__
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
