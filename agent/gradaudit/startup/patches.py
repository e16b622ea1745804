"""The one table of everything that the agent patches. `uninstall` takes it all out again."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradaudit import torch_internals
from gradaudit.backends import ddp, deepspeed, fsdp1, fsdp2, pipeline
from gradaudit.backends.base.averaging import HOOK_SLOTS
from gradaudit.backends.base.outermost_call import OutermostCall
from gradaudit.backends.ddp_variants import manual_optimization, python_reducer, replicated
from gradaudit.backends.unwrapped import by_hand
from gradaudit.guard import guard
from gradaudit.hooks import patching, schedulers, transforms, warning_lines, wrappers
from gradaudit.hooks.captures import CAPTURES
from gradaudit.hooks.events import Handler
from gradaudit.hooks.imports import when_imported
from gradaudit.hooks.loaders import BATCHES
from gradaudit.hooks.patching import Function, hidden
from gradaudit.hooks.saves import SAVES
from gradaudit.hooks.ties import TIES
from gradaudit.notices import decline
from gradaudit.ranks import collectives, meetings
from gradaudit.ranks.collectives import COLLECTIVES
from gradaudit.startup.attachment import ATTACHMENT
from gradaudit.startup.early_waits import START_UP
from gradaudit.startup.waking import WakeOnTraining
from gradaudit.torch_internals import DISTRIBUTED, REPLAY, ROWS, WATCH, saved
from gradaudit.torch_internals.collectives import COLLECTIVES as COLLECTIVE_METHODS
from gradaudit.torch_internals.compiler import keep_scriptable

# Makes the function that takes another's place.
Wrap = Callable[[Function], Function]


class Group(NamedTuple):
    """Patches of one module, by the path of each function in it."""

    module: str
    patches: dict[str, Wrap]
    # The feature that it serves, if torch may lack that.
    feature: str = WATCH
    # What is said if one of the functions is missing. With nothing to say, that one is left out.
    all_or: str = ""
    # The name under which it waits until a script needs it.
    on_demand: str = ""


def to(handler: Handler | str) -> Wrap:
    """Report each call to this handler, or as the `Receiver`'s event of that name."""
    return partial(patching.around, handler=handler)


def _table() -> Iterator[Group]:
    audits = ATTACHMENT
    yield Group(
        "torch",
        {
            "nn.Module.__call__": wrappers.module_call,
            "nn.Module.__init__": wrappers.module_builder,
            "nn.Module.__setstate__": wrappers.module_builder,
            "nn.Module._apply": to(TIES.conversion),
            "utils.swap_tensors": to("tensors_swapped"),
            "compile": wrappers.compiler,
            "Tensor.backward": hidden,
            "autograd.backward": to("backward"),
            "autograd.grad": to("grad"),
            "nn.Module.zero_grad": to("zero_grad"),
            "optim.Optimizer.zero_grad": to("zero_grad"),
            "optim.Optimizer.add_param_group": to(wrappers.parameters_added),
            "optim.lr_scheduler.LRScheduler.__init__": to(schedulers.built),
            "nn.utils.clip_grad_norm_": to("norm_clipping"),
            "nn.utils.clip_grad_value_": to("value_clipping"),
            **_scaler("amp.GradScaler"),
            "utils.data.DistributedSampler.__iter__": to("sampler_started"),
        },
    )
    yield Group(
        "torch",
        {
            "autograd.Function.apply": wrappers.function_apply,
            "backends.mha.get_fastpath_enabled": wrappers.fast_path_switch,
            "nn.Parameter.__init__": wrappers.parameter_builder,
            "autograd.graph.saved_tensors_hooks.__enter__": to("enter_saving_hooks"),
            "distributions.Distribution.__init__": to("distribution_built"),
            "utils.data.dataloader._BaseDataLoaderIter.__next__": to("next_batch"),
            **_each("func.", "vmap grad grad_and_value", transforms.transforming),
            **_each("func.", "jacrev jacfwd hessian", transforms.transforming),
            "vmap": transforms.transforming,
            **_each("func.", "jvp functional_call", transforms.taken_whole),
            # It fails if anything has looked at the size of one of its symbolic tensors.
            "export.export": to("setup_call"),
        },
        REPLAY,
    )
    if not saved.has_raw_saved_tensors():
        counts = {"__enter__": 1, "__exit__": -1}
        hooks = {name: to(partial(saved.note_saving_hooks, n)) for name, n in counts.items()}
        yield Group("torch.autograd.graph", _under("saved_tensors_hooks", hooks), REPLAY)
    yield Group(
        "torch.utils.data.dataloader",
        {
            "_BaseDataLoaderIter._next_index": to(BATCHES.ordering),
            "_SingleProcessDataLoaderIter._next_data": to(BATCHES.fetching),
            "_MultiProcessingDataLoaderIter._next_data": to(BATCHES.fetching),
            "_MultiProcessingDataLoaderIter._process_data": to(BATCHES.worker_delivered),
        },
        ROWS,
    )
    steps = _each("", "LRScheduler.step ReduceLROnPlateau.step", to(schedulers.stepped))
    yield Group("torch.optim.lr_scheduler", steps, on_demand=schedulers.STEPS)
    yield Group("multiprocessing.queues", {"SimpleQueue.put": to(audits.result_sent)})
    yield Group("warnings", {"_showwarnmsg": warning_lines.at_the_scripts_line})

    of_graphs = {
        "capture_begin": to(CAPTURES.begins),
        "capture_end": to(CAPTURES.ends),
        "replay": to("graph_replayed"),
    }
    for graph in ("cuda.CUDAGraph", "xpu.XPUGraph", "accelerator.Graph"):
        yield Group("torch", _under(graph, of_graphs))

    # Checkpoints
    yield Group("torch", _each("", "save serialization.save", _saving("obj", "f")))
    yield Group("safetensors.torch", {"save_file": _saving("tensors", "filename")})
    yield Group(
        "torch.distributed.checkpoint",
        {
            **_each("", "save state_dict_saver.save", _saving("state_dict")),
            **_each("", "async_save state_dict_saver.async_save", to(SAVES.saving_later)),
        },
    )
    for package in ("lightning.fabric", "lightning_fabric"):  # These save to memory first.
        atomic = {"_atomic_save": _saving("checkpoint", "filepath")}
        yield Group(f"{package}.utilities.cloud_io", atomic)
    # All of its copies go through the first two.
    yield Group("shutil", _each("", "copyfile copystat move", to(SAVES.copying)))

    # Collectives
    methods = {name: partial(COLLECTIVES.collective, op) for name, op in COLLECTIVE_METHODS.items()}
    methods |= {n: partial(COLLECTIVES.transfer, n) for n in ("send", "recv", "recv_anysource")}
    through = {name: partial(collectives.through, each) for name, each in methods.items()}
    yield Group(
        "torch.distributed",
        {
            **_under("ProcessGroup", through),
            "Work.wait": partial(collectives.through, COLLECTIVES.wait),
            **_each(
                "", "_verify_params_across_processes _broadcast_coalesced", to(meetings.waiting)
            ),
            "new_group": to(partial(meetings.meeting, "new_group")),
            "monitored_barrier": to(partial(meetings.meeting, "monitored_barrier")),
            "init_process_group": to(START_UP.initializing),
            "destroy_process_group": to("group_destroyed"),
        },
        DISTRIBUTED,
    )
    launcher = {"PContext.close": to(collectives.launcher_closing)}
    yield Group("torch.distributed.elastic.multiprocessing.api", launcher, DISTRIBUTED)

    # DDP
    of_ddp = {
        **_each("", "__init__ __setstate__", to(partial(ddp.built, audits))),
        "forward": to("model_call"),
        "_pre_forward": to(ddp.before_forward),
        "_sync_buffers": to("buffer_sync"),
        "_match_all_reduce_for_bwd_pass": to("joined_round"),
    }
    yield Group(
        "torch",
        {
            **_under("nn.parallel.DistributedDataParallel", of_ddp),
            "distributed._register_comm_hook": to(HOOK_SLOTS.hook_registered),
            "distributed._register_builtin_comm_hook": to(HOOK_SLOTS.builtin_hook_registered),
            "nn.parallel.distributed._DDPJoinHook.main_hook": to(partial(ddp.joined, True)),
            "nn.parallel.distributed._DDPJoinHook.post_hook": to(partial(ddp.joined, False)),
            "distributed.algorithms.join.Join.__init__": to(HOOK_SLOTS.join_began),
        },
        DISTRIBUTED,
    )
    join = {"Join.notify_join_context": to(HOOK_SLOTS.join_notified)}
    yield Group("torch.distributed.algorithms.join", join, DISTRIBUTED, on_demand="Join")
    run = {"DistributedDataParallel._run_ddp_forward": to(manual_optimization.module_run)}
    yield Group("torch.nn.parallel", run, DISTRIBUTED, on_demand="manual optimization")
    call = {"OptimizedModule.__call__": to(python_reducer.compiled_call)}
    yield Group("torch._dynamo.eval_frame", call, DISTRIBUTED, on_demand="Python reducer")
    calls = replicated.ReplicatedCalls(audits)
    of_replicate = {
        "DDP.__call__": to(calls.module_called),
        "_ReplicateState.init": to(calls.wrapper_built),
    }
    yield Group("torch.distributed._composable.replicate", of_replicate, DISTRIBUTED)

    # FSDP
    sharded = fsdp2.FSDP2Calls(audits)
    yield Group(
        "torch.distributed.fsdp",
        {
            "FSDPModule.__call__": to(sharded.module_called),
            "register_fsdp_forward_method": to(sharded.method_registered),
            "_fully_shard._fsdp_param_group.foreach_reduce": to(sharded.shards_reduced),
        },
        DISTRIBUTED,
        f"FSDP2 of torch {torch.__version__} is not supported",
    )
    yield Group(
        "torch.distributed.fsdp",
        {
            "FullyShardedDataParallel.__init__": to(partial(fsdp1.built, audits)),
            "FullyShardedDataParallel.forward": to(OutermostCall(audits)),
            **_each(
                "_runtime_utils.", "_reduce_grad _reduce_grad_no_shard", to(fsdp1.unit_reduced)
            ),
        },
        DISTRIBUTED,
        f"FSDP1 of torch {torch.__version__} is not supported",
    )
    yield Group("torch.distributed.fsdp.sharded_grad_scaler", _scaler("ShardedGradScaler"))

    # Pipelines
    stepped = to(pipeline.Steps(audits).schedule_stepped)
    of_stages = {
        "__init__": to(partial(pipeline.stage_built, audits)),
        **_each("_retrieve_recv_", "activations grads", to(pipeline.received)),
        **_each("", "backward_one_chunk backward_weight_one_chunk", to(pipeline.backward)),
        "perform_reduce_grad": hidden,
    }
    of_schedules = {
        **_each("PipelineSchedule", "Single.step Multi.step", stepped),
        # These run the stages on empty tensors to learn their shapes.
        "PipelineScheduleSingle._initialize_stage": to("setup_call"),
        "PipelineScheduleMulti._initialize_stages": to("setup_call"),
        "_batch_p2p": hidden,
    }
    yield Group(
        "torch.distributed.pipelining",
        {
            **_under("stage._PipelineStageBase", of_stages),
            # The first half of a backward that a zero-bubble schedule splits in two.
            "stage.stage_backward_input": to(pipeline.backward_to_inputs),
            **_under("schedules", of_schedules),
        },
        DISTRIBUTED,
        f"the pipelines of torch {torch.__version__} are not supported",
    )

    # Megatron-Core's own DDP is audited as any model with `main_grad` is.
    megatron = {"DistributedDataParallel.__init__": to(by_hand.megatron_built)}
    yield Group("megatron.core.distributed.distributed_data_parallel", megatron, DISTRIBUTED)

    # DeepSpeed. Its back end declines a release that lacks one of these.
    of_engine = {
        "__init__": to(partial(deepspeed.built, audits)),
        "forward": to("model_call"),
        "backward": to(deepspeed.backward),
        "scale": to(deepspeed.scale),
        "step": hidden,
        "_take_model_step": to(deepspeed.update),
    }
    yield Group("deepspeed.runtime.engine", _under("DeepSpeedEngine", of_engine), DISTRIBUTED)


def _each(prefix: str, names: str, wrap: Wrap) -> dict[str, Wrap]:
    return {prefix + name: wrap for name in names.split()}


def _under(owner: str, patches: Mapping[str, Wrap]) -> dict[str, Wrap]:
    return {f"{owner}.{name}": wrap for name, wrap in patches.items()}


def _saving(*arguments: str) -> Wrap:
    return to(partial(SAVES.saving, arguments))


def _scaler(name: str) -> dict[str, Wrap]:
    # `unscale_` leaves finite gradients finite, so it needs neither a record nor a second look.
    return _under(name, {"scale": to("scale_loss"), "step": to("scaler_step"), "unscale_": hidden})


def install(*, automatic: bool) -> None:
    """With `automatic`, every model that trains from now on is audited."""
    if not torch_internals.has(WATCH):
        decline(f"torch {torch.__version__} lacks what {WATCH} needs")
        return
    if not patching.is_patched():
        try:
            _install()
        except Exception:
            uninstall()
            raise
    if automatic and not ATTACHMENT.automatic:
        ATTACHMENT.audit_everything(until_awake=WakeOnTraining)


def uninstall() -> None:
    ATTACHMENT.reset()
    patching.uninstall()


def _install() -> None:
    wanted = [True]
    for undo in (wanted.clear, BATCHES.clear, START_UP.end, TIES.clear):
        patching.on_uninstall(undo)
    for hook in (
        register_optimizer_step_pre_hook(wrappers.step_hook("before_update")),
        register_optimizer_step_post_hook(wrappers.step_hook("after_update")),
        register_module_parameter_registration_hook(TIES.parameter_hook),
        register_module_module_registration_hook(TIES.module_hook),
    ):
        patching.on_uninstall(hook.remove)
    for group in _table():
        if group.feature == DISTRIBUTED and not torch.distributed.is_available():
            continue
        if not torch_internals.has(group.feature):
            continue
        if group.on_demand:
            patching.when_demanded(group.on_demand, partial(_apply, group))
        elif group.module in sys.modules:
            _apply(group)
        else:
            when_imported(group.module, partial(_apply_late, group, wanted))


def _apply_late(group: Group, wanted: list[bool]) -> None:
    """Its module has been imported. `wanted` is empty if the patches are gone by now."""
    if wanted:
        guard(_apply, group)


def _apply(group: Group) -> None:
    places = {path: _place_of(sys.modules[group.module], path) for path in group.patches}
    if group.all_or and None in places.values():
        decline(group.all_or)
        return
    # A function that has two names gets one wrapper, so that they stay the same function.
    made: dict[tuple[Wrap, int], Function] = {}
    for path, place in places.items():
        if place is None:
            continue
        owner, name, found = place
        wrap = group.patches[path]
        if isinstance(found, classmethod | staticmethod):
            replacement: Any = type(found)(wrap(found.__func__))
        else:
            replacement = made.setdefault((wrap, id(found)), wrap(found))
        if isinstance(owner, ModuleType):
            patching.on_uninstall(keep_scriptable(replacement, found))
            # Pickle looks for a function by these, and insists on finding the very same one.
            replacement.__module__, replacement.__qualname__ = owner.__name__, name
        patching.replace(owner, name, replacement)


def _place_of(module: ModuleType, path: str) -> tuple[Any, str, Any] | None:
    """The owner and the name of a function, and the function as that owner has it."""
    *outer, name = path.split(".")
    try:
        owner = torch_internals.resolve(".".join(outer), module)
    except AttributeError:
        return None
    if name in vars(owner):
        return owner, name, vars(owner)[name]
    if name == "__call__":  # A class that is mixed into a module's, ahead of `Module`.
        return owner, name, wrappers.next_call(owner)
    return (owner, name, object.__init__) if name == "__init__" else None


os.register_at_fork(after_in_child=ATTACHMENT.forked)
