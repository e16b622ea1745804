"""The insides of DeepSpeed's engine and optimizers. It is never imported from here."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

# The package itself imports torch, so it may be half loaded when the agent arrives.
ENGINE_MODULE = "deepspeed.runtime.engine"
# The engine's method that applies the accumulated gradients. Every rank calls it together.
UPDATE = "_take_model_step"


def trains(engine: Any) -> bool:
    """That of a reference model has no optimizer."""
    return getattr(engine, "basic_optimizer", None) is not None


def feature_beyond_zero(engine: Any) -> str:
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": getattr(engine, "mp_world_size", 1) > 1,
        "sequence parallelism": getattr(engine, "sequence_parallel_size", 1) > 1,
        "experts": getattr(engine, "has_moe_layers", False),
        "DeepCompile": getattr(engine, "is_deepcompile_enabled", bool)(),
        "ZenFlow": getattr(engine, "zenflow", False),
        "its hybrid engine": type(engine).__name__ == "DeepSpeedHybridEngine",
    }
    return next((name for name, used in features.items() if used), "")


def updates_replicas_apart(engine: Any) -> bool:
    """The 1-bit optimizers exchange something else than gradients, and not in every step."""
    return ".onebit." in type(engine.basic_optimizer).__module__


def loss_scale(engine: Any) -> float | None:
    if scaler := getattr(engine, "torch_autocast_z0_gradscaler", None):
        return float(scaler.get_scale())
    optimizer = engine.optimizer
    holder = getattr(optimizer, "loss_scale_config", None) or getattr(
        optimizer, "loss_scaler", None
    )
    scale = getattr(holder or optimizer, "cur_scale", None)
    return float(scale) if scale is not None and (scale != 1 or engine.fp16_enabled()) else None


def refuse_update(engine: Any) -> Callable[[], None]:
    """Have the coming update dropped as an overflow is. Return what undoes that."""
    optimizer = engine.optimizer
    if not (engine.zero_optimization() and hasattr(optimizer, "_update_scale")):
        return _override(optimizer, "step", lambda *_, **__: None)  # The engine clears gradients.
    update_scale = optimizer._update_scale

    def as_overflow(_found: bool) -> None:
        optimizer.overflow = True
        update_scale(True)

    return _override(optimizer, "_update_scale", as_overflow)


def forget_overflow(engine: Any) -> None:
    """Some releases set this flag only where they check for overflows, and so never clear it."""
    if engine.zero_optimization() and hasattr(engine.optimizer, "_update_scale"):
        engine.optimizer.overflow = False


def _override(owner: Any, name: str, method: Callable[..., None]) -> Callable[[], None]:
    state = vars(owner)
    before = state.get(name)
    state[name] = method
    return lambda: state.__delitem__(name) if before is None else state.__setitem__(name, before)


def is_partitioned(parameter: Tensor) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def own_partition(tensor: Any) -> Tensor:
    """Without the padding at its end. It is empty while it is on NVMe."""
    values: Tensor = tensor.ds_tensor if is_partitioned(tensor) else tensor
    if values is not tensor:
        size = tensor.ds_tensor.ds_numel
        if (left := tensor.ds_numel - tensor.ds_process_group.rank() * size) < size:
            values = values[: max(0, left)]
    return values


def why_not_lent(engine: Any) -> str:
    """Empty where the partitions hold the values that forward uses."""
    if getattr(engine.optimizer, "params_in_nvme_and_cpu", False):
        return "the weights are on NVMe"
    quantized = engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights()
    return "the weights are gathered quantized" if quantized else ""


def remove_engine_hooks(module: nn.Module) -> None:
    """Give the module new hook tables, without those that gather weights and run timers."""
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = vars(module)[table]
        vars(module)[table] = type(hooks)(
            (key, hook)
            for key, hook in hooks.items()
            if not str(getattr(hook, "__module__", "")).startswith("deepspeed.")
        )


def autocast_of(engine: Any) -> AbstractContextManager[Any]:
    enter = getattr(sys.modules[ENGINE_MODULE], "autocast_if_enabled", None)
    return nullcontext() if enter is None else enter(engine)
