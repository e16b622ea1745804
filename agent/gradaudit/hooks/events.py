"""The events that the patches report: to the agent in training, and to a replay in a diagnosis."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

# Called with a patched call's result or error, once that call has ended.
Finish = Callable[[Any, BaseException | None], None]


class Instead(NamedTuple):
    """Run `function(original, args, kwargs)` in place of the patched call."""

    function: Callable[[Callable[..., Any], Any, Any], Any]
    # Only for a single operation.
    finish: Finish | None = None


Reaction = Finish | Instead | None
Handler = Callable[[Any, Any], Reaction]


class Receiver:
    """Gets the events. `args` and `kwargs` are those of a patched call, before that call."""

    replaying = False

    def original_of(self, module: Any) -> Any:
        """The script's module, of which a replay runs this copy."""
        return module

    def model_call(self, args: Any, kwargs: Any) -> Reaction:
        """The call of a wrapper, such as DDP."""

    def sharded_call(self, args: Any, kwargs: Any) -> Reaction:
        """The call of any module that FSDP has sharded. Reported only during a replay."""

    def wrapper_collectives(self, args: Any, kwargs: Any) -> Reaction:
        """A wrapper talks to its peers before it calls the model."""

    def buffer_sync(self, args: Any, kwargs: Any) -> Reaction:
        """A wrapper overwrites the model's buffers with a peer's."""

    def joined_round(self, args: Any, kwargs: Any) -> Reaction:
        """A rank that has run out of inputs takes part in its peers' reduction."""

    def module_call(self, args: Any, kwargs: Any) -> Reaction:
        """The call of a module. Reported only while `ROUTE.modules`, as are the next two."""

    def fast_path_call(self, args: Any, kwargs: Any) -> Reaction:
        """The `forward` of a layer that a function mode would take off its fast path."""

    def function_apply(self, args: Any, kwargs: Any) -> Reaction:
        """The call of a custom autograd Function."""

    def compiled_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        """The call of a function that `torch.compile` returned."""

    def module_compiled(self, compiled: Any) -> None:
        """`torch.compile` has returned this module."""

    def module_converted(self, args: Any, kwargs: Any) -> None:
        """A module is moved or cast, which may give its tensors other memory."""

    def tensors_swapped(self, args: Any, kwargs: Any) -> Reaction:
        """`swap_tensors`, which refuses a tensor that anything else refers to."""

    def backward(self, args: Any, kwargs: Any) -> Reaction:
        """`torch.autograd.backward`."""

    def grad(self, args: Any, kwargs: Any) -> Reaction:
        """`torch.autograd.grad`."""

    def zero_grad(self, args: Any, kwargs: Any) -> Reaction:
        """`zero_grad` of an optimizer or of a module."""

    def norm_clipping(self, args: Any, kwargs: Any) -> Reaction:
        """`clip_grad_norm_`."""

    def value_clipping(self, args: Any, kwargs: Any) -> Reaction:
        """`clip_grad_value_`."""

    def setup_call(self, args: Any, kwargs: Any) -> Reaction:
        """A call that may run a model, on tensors that are no part of any step."""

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

    def group_destroyed(self, args: Any, kwargs: Any) -> Reaction:
        """`destroy_process_group`."""

    def capture_begins(self, args: Any, kwargs: Any) -> None:
        """`CUDAGraph.capture_begin`."""

    def captured_backward(self, args: Any, kwargs: Any) -> Reaction:
        """A backward that is only being captured."""

    def captured_update(self, optimizer: Any) -> None:
        """Likewise, an optimizer's `step`."""

    def graph_replayed(self, args: Any, kwargs: Any) -> Reaction:
        """`CUDAGraph.replay`."""

    def about_to_save(self) -> None:
        """The script saves something, for which it will wait for the device."""

    def parameter_built(self) -> None:
        """A parameter has been built, by any module or by none."""

    def optimizer_changed(self, optimizer: Any) -> None:
        """An optimizer has been built, or has got more parameters."""

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """An optimizer's `step` begins. May return other arguments for it."""

    def step_ended(self, wrapper: Any) -> None:
        """A schedule has run all the backwards of a step."""

    def wrapper_update(self, wrapper: Any, optimizer: Any) -> Finish | None:
        """A wrapper that owns its optimizer is about to apply what it has accumulated."""

    def after_step_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """The optimizer's own hooks have run too. Reported only where it has been asked for."""

    def before_later_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """The step itself is over, and the optimizer's own hooks come next. Likewise asked for."""

    def after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """An optimizer's `step` has returned. It is not reported if that raises."""

    def call_raised(self) -> None:
        """An exception has left the outermost patched call, perhaps from the agent's own code."""


def combined(*receivers: Receiver) -> Receiver:
    """One receiver that gives each event to the last of these that has a method for it."""
    whole = Receiver()
    for receiver in receivers:
        for name, default in vars(Receiver).items():
            if callable(default) and getattr(type(receiver), name) is not default:
                setattr(whole, name, getattr(receiver, name))
    return whole


class ByThread:
    """Gives the events of the thread that builds it to one receiver, and the rest to another."""

    def __init__(self, own: Receiver, others: Receiver) -> None:
        self._thread, self._own, self._others = threading.get_ident(), own, others

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own if threading.get_ident() == self._thread else self._others, name)
