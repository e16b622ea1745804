"""What the patches report, and to whom: the agent while training, a replay while diagnosing."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from gradaudit.guard import absorb
from gradaudit.torch_internals.modes import (
    count_dispatch_modes,
    no_dispatch_modes,
    no_function_modes,
)

T = TypeVar("T")

# Called with a patched call's result or error, once that call has ended.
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
        """The call of a wrapper, such as DDP."""

    def sharded_call(self, args: Any, kwargs: Any) -> Reaction:
        """Of any module that FSDP has sharded. Reported only during a replay."""

    def wrapper_collectives(self, args: Any, kwargs: Any) -> Reaction:
        """A wrapper talks to its peers before it calls the model."""

    def buffer_sync(self, args: Any, kwargs: Any) -> Reaction:
        """A wrapper overwrites the model's buffers with a peer's."""

    def joined_round(self, args: Any, kwargs: Any) -> Reaction:
        """A rank that has run out of inputs takes part in its peers' reduction."""

    def module_call(self, args: Any, kwargs: Any) -> Reaction:
        """Reported only while `ROUTE.hearing`, as are the next two."""

    def fast_path_call(self, args: Any, kwargs: Any) -> Reaction:
        """The `forward` of a layer that a function mode would take off its fast path."""

    def function_apply(self, args: Any, kwargs: Any) -> Reaction:
        """A custom autograd Function."""

    def compiled_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        """A function that `torch.compile` returned."""

    def module_compiled(self, compiled: Any) -> None:
        """`torch.compile` has returned this module."""

    def backward(self, args: Any, kwargs: Any) -> Reaction:
        """`torch.autograd.backward`."""

    def grad(self, args: Any, kwargs: Any) -> Reaction:
        """`torch.autograd.grad`."""

    def zero_grad(self, args: Any, kwargs: Any) -> Reaction:
        """Of an optimizer or of a module."""

    def unheard_call(self, args: Any, kwargs: Any) -> Reaction:
        """A call that must find no function mode of the agent's."""

    def clipping(self, args: Any, kwargs: Any) -> Reaction:
        """`clip_grad_norm_` or `clip_grad_value_`."""

    def setup_call(self, args: Any, kwargs: Any) -> Reaction:
        """It may call a model, on tensors that are no part of any step."""

    def next_batch(self, args: Any, kwargs: Any) -> Reaction:
        """A DataLoader is asked for a batch."""

    def sampler_started(self, args: Any, kwargs: Any) -> Reaction:
        """`DistributedSampler.__iter__`."""

    def scale_loss(self, args: Any, kwargs: Any) -> Reaction:
        """`GradScaler.scale`."""

    def scaler_step(self, args: Any, kwargs: Any) -> Reaction:
        """`GradScaler.step`."""

    def enter_saving_hooks(self, args: Any, kwargs: Any) -> Reaction:
        """`saved_tensors_hooks.__enter__`, which checkpoints use too."""

    def distribution_built(self, args: Any, kwargs: Any) -> Reaction:
        """The constructor that all distributions share, which refuses a NaN."""

    def parameter_built(self) -> None:
        """Any module may be building it, or none."""

    def optimizer_changed(self, optimizer: Any) -> None:
        """It has been built, or has got more parameters."""

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """May return other arguments for `step`."""

    def step_ended(self, wrapper: Any) -> None:
        """A schedule has run all the backwards of a step."""

    def wrapper_update(self, wrapper: Any, optimizer: Any) -> Finish | None:
        """A wrapper that owns its optimizer is about to apply what it has accumulated."""

    def after_step_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """The optimizer's own hooks have run too. Reported only where it has been asked for."""

    def before_later_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """The step itself is over, and the optimizer's own hooks come next. Likewise asked for."""

    def after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """It is not reported if `step` raises."""


def combined(*receivers: Receiver) -> Receiver:
    """One receiver that gives each event to the last of these that has a method for it."""
    whole = Receiver()
    for receiver in receivers:
        for name, default in vars(Receiver).items():
            if callable(default) and getattr(type(receiver), name) is not default:
                setattr(whole, name, getattr(receiver, name))
    return whole


class Route:
    def __init__(self) -> None:
        self.receiver = Receiver()
        # Whether calls of every module and custom Function are wanted. Inside a model they are not.
        self.hearing = False


ROUTE = Route()


def handle(handler: Callable[..., T], *args: Any) -> T | None:
    """Run the agent's code unseen by modes and tensor subclasses, and absorb its errors."""
    with no_function_modes():
        try:
            if count_dispatch_modes() and not ROUTE.receiver.replaying:
                with no_dispatch_modes():
                    return handler(*args)
            return handler(*args)
        except Exception as error:
            absorb(error)
            return None


def call_through(reaction: Reaction, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make a patched call. Its own errors pass through, and those of the agent do not."""
    if reaction is None:
        return original(*args, **kwargs)
    if isinstance(reaction, Instead):
        return reaction.function(original, args, kwargs)
    try:
        result = original(*args, **kwargs)
    except BaseException as error:
        handle(reaction, None, error)
        raise
    handle(reaction, result, None)
    return result
