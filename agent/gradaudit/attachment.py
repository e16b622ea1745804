"""Which models are audited, and the calls of DDP and FSDP that concern one of them."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import weakref
from collections import Counter
from collections.abc import Set
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradaudit import torch_internals
from gradaudit.guard import guard, log
from gradaudit.host.events import ROUTE, Instead, Reaction, Receiver
from gradaudit.launch import Launch
from gradaudit.options import OptionError, Options, disabled
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.distributed import (
    builtin_hook,
    divides_by_active_ranks,
    register_comm_hook,
    uses_python_reducer,
)
from gradaudit.torch_internals.engine import in_backward
from gradaudit.torch_internals.fsdp import fsdp_params, is_tensor_parallel, sharded_parameter
from gradaudit.torch_internals.modes import in_graph_capture
from gradaudit.torch_internals.tensors import is_dtensor

if TYPE_CHECKING:
    from gradaudit.backends.ddp import Averaging, ScriptHook
    from gradaudit.host.identity import RunIdentity
    from gradaudit.loop.agent import Agent
    from gradaudit.watch.model import AuditedModel

_declined: set[str] = set()


def decline(reason: str) -> None:
    """Say once why something is not audited. Training goes on."""
    if reason not in _declined:
        _declined.add(reason)
        if launch := Launch.from_env():
            launch.decline(reason)
        elif os.environ.get("LOCAL_RANK", "0") == "0":
            log.warning("gradaudit: %s", reason)


class Attachment:
    """Every process of a job loads this, so gRPC, protobuf and threads wait for the first model."""

    def __init__(self) -> None:
        self.automatic = False
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._agent: Agent | None = None
        self._options: Options | None = None
        self._identity: RunIdentity | None = None
        self._averagings: weakref.WeakKeyDictionary[nn.Module, Averaging] = (
            weakref.WeakKeyDictionary()
        )
        self._left_alone: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._ordinals: Counter[str] = Counter()
        # While a DDP constructor runs: the hook that it registered for itself.
        self._constructor_hooks: list[ScriptHook] | None = None
        self._sharded_depth = 0
        self._parents_agents: list[Agent] = []

    def attach_by_hand(
        self, wrapper: nn.Module, options: Options, named: Set[str]
    ) -> AuditedModel | None:
        if self._agent is None:
            self._options = options
        else:
            self._options = self._agent.adopt_policy(options, named)
        self._left_alone.discard(wrapper)
        return self._model(wrapper) or self._attach(wrapper)

    def release(self, model: AuditedModel) -> None:
        if self._agent is None or model not in self._agent.models.values():
            return
        if wrapper := model.wrapper():
            self._left_alone.add(wrapper)
        if len(self._agent.models) == 1 and not self.automatic:
            self.close()
        else:
            self._agent.remove(model)

    def close(self) -> None:
        agent, self._agent = self._agent, None
        if agent is not None:
            ROUTE.receiver = Receiver()
            guard(agent.close)

    def forked(self) -> None:
        """A DataLoader worker must not touch the channel, not even by freeing it."""
        if self._agent is not None:
            self._parents_agents.append(self._agent)
            guard(self._agent.listener.switch, False)
            self._agent, self.automatic, ROUTE.receiver = None, False, Receiver()

    def _model(self, wrapper: object) -> AuditedModel | None:
        return self._agent.model_of(wrapper) if self._agent else None

    def _prepare(self) -> RunIdentity | None:
        from gradaudit.host.identity import RunIdentity

        try:
            self._options = self._options or Options.from_env()
        except OptionError as error:
            decline(str(error))
            return None
        self._identity = self._identity or RunIdentity(self._options)
        self._identity.offer()
        return self._identity

    def _attach(self, wrapper: nn.Module) -> AuditedModel | None:
        from gradaudit.backends.ddp import DDPModel
        from gradaudit.backends.fsdp2 import FSDPModel
        from gradaudit.loop.agent import Agent

        self._left_alone.add(wrapper)
        if reason := _unsupported(wrapper):
            decline(reason)
            return None
        identity, options = self._prepare(), self._options
        if identity is None or options is None:
            return None
        model: AuditedModel
        if isinstance(wrapper, DistributedDataParallel):
            model = DDPModel(
                wrapper,
                self._take_hook_slot(wrapper),
                self._ordinal,
                lambda name: not options.ignores("replica_drift", name),
            )
        else:
            model = FSDPModel(wrapper, self._ordinal)
        if self._agent is None:
            for feature in torch_internals.missing_features():
                decline(f"torch {torch.__version__} lacks what {feature} needs; the rest works")
            ROUTE.receiver = self._agent = Agent(options, identity, model.device, self.optimizers)
            atexit.register(self.close)
            # A forked `multiprocessing` child skips `atexit`.
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)
        self._agent.add(wrapper, model)
        self._left_alone.discard(wrapper)
        return model

    def _take_hook_slot(self, ddp: DistributedDataParallel) -> Averaging | None:
        from gradaudit.backends.ddp import Averaging

        if ddp in self._averagings:
            return self._averagings[ddp]
        averaging = Averaging(ddp)
        if self._constructor_hooks:
            averaging.script_hook = self._constructor_hooks[0]
        self._constructor_hooks = None
        try:
            register_comm_hook(ddp, averaging)
        except RuntimeError:
            return None
        self._averagings[ddp] = averaging
        return averaging

    def _ordinal(self, group: str) -> int:
        self._ordinals[group] += 1
        return self._ordinals[group] - 1

    def ddp_built(self, args: Any, kwargs: Any) -> Reaction:
        if not self.automatic or disabled() or ROUTE.receiver.replaying:
            return None
        self._prepare()
        self._constructor_hooks = []

        def finish(_result: Any, error: BaseException | None) -> None:
            hooks, ddp = self._constructor_hooks, args[0]
            try:
                if error is None:
                    self._attach(ddp)
            finally:
                self._constructor_hooks = None
                if hooks and error is None and ddp not in self._averagings:
                    register_comm_hook(ddp, hooks[0][1], hooks[0][0])

        return finish

    def hook_registered(self, args: Any, kwargs: Any) -> Reaction:
        named = dict(zip(("reducer", "state", "comm_hook"), args, strict=False)) | kwargs
        return self._compose(named["reducer"], (named["state"], named["comm_hook"]))

    def builtin_hook_registered(self, args: Any, kwargs: Any) -> Reaction:
        hook = builtin_hook(args[1])
        ddp = self._owner_of(args[0])
        return None if ddp is None else self._compose(args[0], (ddp.process_group, hook))

    def _owner_of(self, reducer: Any) -> Any:
        return next((ddp for ddp in self._averagings if ddp.reducer is reducer), None)

    def _compose(self, reducer: Any, script_hook: ScriptHook) -> Reaction:
        """The agent has the one slot, and calls the script's hook from it."""
        if self._constructor_hooks is not None:
            self._constructor_hooks.append(script_hook)
            return Instead(_nothing)
        ddp = self._owner_of(reducer)
        if ddp is None or self._averagings[ddp].script_hook is not None:
            return None  # A second registration gets PyTorch's own error.
        self._averagings[ddp].script_hook = script_hook
        if watcher := self._averagings[ddp].watcher:
            watcher.note_script_hook(script_hook[1])
        return Instead(_nothing)

    def before_ddp_forward(self, args: Any, kwargs: Any) -> Reaction:
        if averaging := self._averagings.get(args[0]):
            averaging.before_forward(args[0])
        agent, model = self._agent, self._model(args[0])
        return agent.collectives_before_forward(model) if agent and model else None

    def buffers_synced(self, args: Any, kwargs: Any) -> Reaction:
        agent, model = self._agent, self._model(args[0])
        return agent.buffer_sync(model) if agent and model else None

    def join_notified(self, args: Any, kwargs: Any) -> Reaction:
        ddp = args[0] if args else kwargs["joinable"]
        if not isinstance(ddp, DistributedDataParallel) or ddp not in self._averagings:
            return None

        def finish(work: Any, _error: BaseException | None) -> None:
            if divides_by_active_ranks(ddp):
                self._averagings[ddp].active_ranks = work

        return finish

    def joined(self, args: Any, kwargs: Any) -> Reaction:
        if averaging := self._averagings.get(args[0].ddp):
            averaging.before_forward(args[0].ddp)
        if model := self._model(args[0].ddp):
            model.pulse.joined = True
        return None

    def joined_reduction(self, args: Any, kwargs: Any) -> Reaction:
        model = self._model(args[0])
        return (lambda _result, _error: model.note_joined_round()) if model else None

    def join_ended(self, args: Any, kwargs: Any) -> Reaction:
        if model := self._model(args[0].ddp):
            model.pulse.joined = False
        return None

    def optimizer_built(self, args: Any, kwargs: Any) -> Reaction:
        return lambda _result, error: None if error else self.optimizers.add(args[0])

    def compiled(self, result: Any) -> None:
        inner = compiled_inside(result) if isinstance(result, nn.Module) else None
        if model := self._model(inner):
            model.compiled_wrapper = weakref.ref(result)

    def sharded_call(self, args: Any, kwargs: Any) -> Reaction:
        """The outermost sharded module that is called is the model."""
        root = args[0]
        if self._sharded_depth or ROUTE.receiver.replaying or in_backward():
            return None
        wanted = self.automatic and not disabled() and root not in self._left_alone
        if wanted and self._model(root) is None and not self._inside_a_model(root):
            self._attach(root)
        inner = ROUTE.receiver.model_call(args, kwargs)
        self._sharded_depth += 1

        def finish(result: Any, error: BaseException | None) -> None:
            self._sharded_depth -= 1
            if inner is not None and not isinstance(inner, Instead):
                inner(result, error)

        return finish

    def _inside_a_model(self, module: nn.Module) -> bool:
        models = self._agent.models.values() if self._agent else ()
        if any(id(module) in model.module_paths() for model in models):
            self._left_alone.add(module)
        return module in self._left_alone

    def shards_reduced(self, args: Any, kwargs: Any) -> Reaction:
        if in_graph_capture():
            return None
        shards = [sharded_parameter(each) for each in args[0]]
        for model in self._agent.models.values() if self._agent else ():
            if model.sharded and id(shards[0]) in model.names:
                model.scan_group(shards, args[1])
                return lambda _result, _error: model.pulse.end_waiting()
        return None


def _nothing(*_args: Any) -> None:
    return None


def _unsupported(wrapper: nn.Module) -> str:
    if not any(parameter.requires_grad for parameter in wrapper.parameters()):
        return f"{type(wrapper).__name__} has no trainable parameter"
    if not isinstance(wrapper, DistributedDataParallel):
        records = [record for record, _ in fsdp_params(wrapper)]
        parallel = not records or any(map(is_tensor_parallel, records))
    elif uses_python_reducer(wrapper):
        return "DDP's Python reducer is not supported"
    elif not hasattr(wrapper, "reducer"):
        return "a DDP model that delays every all-reduce is not supported"
    else:
        parallel = any(map(is_dtensor, wrapper.parameters()))
    return "tensor parallelism is not supported" if parallel else ""


ATTACHMENT = Attachment()
