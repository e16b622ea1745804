"""Where wrappers lie inside each other, as FSDP's do, the outermost that is called is the model."""

from collections.abc import Callable
from typing import Any

from torch import nn

from gradaudit import sites
from gradaudit.host.events import ROUTE, Instead, Reaction
from gradaudit.torch_internals.engine import in_backward
from gradaudit.torch_internals.modules import plain_name
from gradaudit.watch.backend import Audits
from gradaudit.watch.network import Network, trainable


def network_of(wrapper: nn.Module, is_wrapper: Callable[[nn.Module], bool]) -> Network:
    """Of blocks that are wrapped one by one, each is named by its path in their plain caller."""
    inside, path = set(wrapper.modules()), ""
    for frame in sites.frames():
        first = frame.f_code.co_varnames[:1] if frame.f_code.co_name == "forward" else ()
        if first and isinstance(caller := frame.f_locals.get(first[0]), nn.Module):
            paths = {module: name for name, module in caller.named_modules()}
            if any(is_wrapper(each) and trainable(each) for each in paths.keys() - inside):
                path = paths.get(wrapper, path)
    return Network([wrapper], trainable(wrapper), plain_name(path))


class OutermostCall:
    """A handler for the call of each of those wrappers."""

    def __init__(self, audits: Audits) -> None:
        self._audits = audits
        self._inside_a_call = False

    def __call__(self, args: Any, kwargs: Any) -> Reaction:
        if ROUTE.receiver.replaying:
            return ROUTE.receiver.sharded_call(args, kwargs)
        if self._inside_a_call or in_backward():
            return None
        if self._audits.wants(args[0]) and self._audits.expect_wrapper():
            self._audits.audit(args[0])
        inner = ROUTE.receiver.model_call(args, kwargs)
        self._inside_a_call = True

        def finish(result: Any, error: BaseException | None) -> None:
            self._inside_a_call = False
            if inner is not None and not isinstance(inner, Instead):
                inner(result, error)

        return finish
