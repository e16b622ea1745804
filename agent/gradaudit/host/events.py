"""What the patches report, and to whom: the agent while training, a replay while diagnosing."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradaudit.guard import guard

Finish = Callable[[Any, BaseException | None], None]


class Instead(NamedTuple):
    """Run `function(original, args, kwargs)` in place of the patched call."""

    function: Callable[[Callable[..., Any], Any, Any], Any]


Reaction = Finish | Instead | None
Handler = Callable[[Any, Any], Reaction]


class Receiver:
    """Each method gets a patched call's arguments, `self` or `cls` first, before that call."""

    replaying = False

    def model_call(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def module_call(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def fast_path_call(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def function_apply(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def compiled_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        return None

    def backward(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def grad(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def zero_grad(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def unheard_call(self, args: Any, kwargs: Any) -> Reaction:
        """A call that must find no function mode of the agent's."""
        return None

    def next_batch(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def scale_loss(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def scaler_step(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def enter_saving_hooks(self, args: Any, kwargs: Any) -> Reaction:
        return None

    def before_update(self, optimizer: Any) -> None:
        return None

    def after_update(self, optimizer: Any) -> None:
        return None


class Route:
    def __init__(self) -> None:
        self.receiver = Receiver()
        # Whether calls of every module and custom Function are wanted. Inside a model they are not.
        self.hearing = False


ROUTE = Route()


def call_through(reaction: Reaction, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make a patched call. Its own errors pass through, and those of the agent do not."""
    if reaction is None:
        return original(*args, **kwargs)
    if isinstance(reaction, Instead):
        return reaction.function(original, args, kwargs)
    try:
        result = original(*args, **kwargs)
    except BaseException as error:
        guard(reaction, None, error)
        raise
    guard(reaction, result, None)
    return result
