"""`replicate`: hooks on the script's own module drive a DDP that is built in its first forward."""

import weakref
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradaudit.backends.ddp import DDP
from gradaudit.hooks.events import Reaction
from gradaudit.hooks.route import IN_CALL, ROUTE
from gradaudit.model.backend import Audits, CopyOf
from gradaudit.torch_internals import ddp_variants as internals

# Those of replicated modules whose first forward has begun.
_states: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Replicated(DDP):
    @staticmethod
    def fits(ddp: DistributedDataParallel) -> bool:
        return any(internals.owns(each, ddp) for each in _states)

    def root_of(self, ddp: DistributedDataParallel) -> nn.Module:
        root: nn.Module = next(each for each in _states if internals.owns(each, ddp)).module
        return root

    def note_forward(self) -> None:
        """The wrapper learns of `set_requires_gradient_sync` only in the module's hook."""
        if ddp := self.wrapper():
            state = internals.replicate_state(self.network.roots[0])
            vars(ddp)["require_backward_grad_sync"] = internals.syncs(state)
        super().note_forward()

    def prepare_replay(self, copy_of: CopyOf) -> None:
        super().prepare_replay(copy_of)
        internals.drop_data_parallel_hooks(copy_of(self.network.roots[0]))

    def call_locally(self, copy_of: CopyOf, args: Any, kwargs: Any) -> Any:
        if ddp := self.wrapper():
            args, kwargs = internals.moved_to_device(ddp, args, kwargs)
        return copy_of(self.network.roots[0])(*args, **kwargs)


class ReplicatedCalls:
    """Reports each call of a replicated module as one of its wrapper."""

    def __init__(self, audits: Audits) -> None:
        self._audits = audits
        # By state: the arguments of a first call, and then the reaction to it.
        self._first_calls: dict[Any, Any] = {}

    def module_called(self, args: Any, kwargs: Any) -> Reaction:
        state = internals.replicate_state(args[0])
        if state is None or ROUTE.receiver.replaying:
            return None
        if (ddp := internals.wrapper_of(state)) is not None:
            return ROUTE.receiver.model_call((ddp, *args[1:]), kwargs)
        self._first_calls[state] = (args[1:], kwargs)
        ROUTE.enter(ROUTE.inside | IN_CALL)

        def finish(result: Any, error: BaseException | None) -> None:
            if callable(inner := self._first_calls.pop(state)):
                inner(result, error)

        return finish

    def wrapper_built(self, args: Any, kwargs: Any) -> Reaction:
        _states.add(state := args[0])
        wanted = self._audits.wants(args[1])

        def finish(_result: Any, error: BaseException | None) -> None:
            if error is not None:
                return
            if not wanted:  # It lies in a pipeline's stage, or in a model that is audited.
                self._audits.leave_alone(internals.wrapper_of(state))
            elif isinstance(first := self._first_calls.get(state), tuple):
                called = (internals.wrapper_of(state), *first[0])
                self._first_calls[state] = ROUTE.receiver.model_call(called, first[1])

        return finish
