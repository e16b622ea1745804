"""Where wrappers lie inside each other, as FSDP's do, the outermost that is called is the model."""

from typing import Any

from gradaudit.hooks.events import Instead, Reaction
from gradaudit.hooks.route import IN_CALL, ROUTE
from gradaudit.model.backend import Audits
from gradaudit.torch_internals.engine import in_backward


class OutermostCall:
    """A handler for the call of each of those wrappers."""

    def __init__(self, audits: Audits) -> None:
        self._audits = audits
        self._inside_a_call = self._recorded = False

    def __call__(self, args: Any, kwargs: Any) -> Reaction:
        if ROUTE.receiver.replaying:
            return ROUTE.receiver.sharded_call(args, kwargs)
        # An interruption may have kept the flag from being cleared.
        if (
            self._inside_a_call and (ROUTE.inside & IN_CALL or not self._recorded)
        ) or in_backward():
            return None
        if self._audits.wants(args[0]) and self._audits.expect_wrapper():
            self._audits.audit(args[0])
        inner = ROUTE.receiver.model_call(args, kwargs)
        self._inside_a_call, self._recorded = True, inner is not None

        def finish(result: Any, error: BaseException | None) -> None:
            self._inside_a_call = False
            if inner is not None and not isinstance(inner, Instead):
                inner(result, error)

        return finish
