"""Which calls of the script are heard one by one, and which are taken whole or not at all."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradaudit import torch_internals
from gradaudit.detecting.context import Context
from gradaudit.detectors.nonfinite.lost_loss import LostLoss
from gradaudit.host.events import Finish, Reaction, Receiver
from gradaudit.host.listener import Listener
from gradaudit.loop.deep_audits import DeepAudits
from gradaudit.torch_internals.compiler import compiled_inside, is_compiled
from gradaudit.torch_internals.modes import in_transform, no_function_modes
from gradaudit.watch import calls
from gradaudit.watch.model import AuditedModel
from gradaudit.watch.recorder import has_gradients
from gradaudit.watch.tape import CALL, Entry


class Hearing(Receiver):
    """The part of the agent that switches the listener, and feeds the tape and deep audits."""

    def __init__(self, context: Context, deep: DeepAudits, lost_loss: LostLoss) -> None:
        self.models = context.models
        self.listener = Listener(self._operation)
        self._context = context
        self._recorder = context.recorder
        self._deep = deep
        self._lost_loss = lost_loss
        self._records = torch_internals.has(torch_internals.REPLAY)
        self._thread = threading.get_ident()
        # How many calls under way must not be heard, such as backward and compiled code.
        self._quiet = 0
        self._loading = 0
        self._updating = False
        self._without_models: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

    def model_of(self, wrapper: object) -> AuditedModel | None:
        model = self.models.get(id(wrapper))
        return model if model is not None and model.wrapper() is wrapper else None

    def _hears(self) -> bool:
        return threading.get_ident() == self._thread and not self.listener.handling

    def _taping(self) -> bool:
        return self._recorder.listening and self._recorder.open is None and not self._loading

    def _listen(self) -> None:
        wanted = self._taping() or self._deep.running or self._loading > 0
        if threading.get_ident() == self._thread:
            self.listener.switch(wanted and not self._quiet and not self._updating)

    def _span(
        self, *, quiet: bool, entry: Entry | None = None, then: Finish | None = None
    ) -> Finish:
        """Stop hearing, or only taping, until a call ends."""
        self._quiet += quiet
        self._listen()

        def finish(result: Any, error: BaseException | None) -> None:
            try:
                self.listener.switch(False)
                if entry is not None:
                    self._recorder.end_call(entry, result)
                if then is not None:
                    then(result, error)
            finally:
                self._quiet -= quiet
                self._listen()

        return finish

    def _opaque(self, target: Any, args: Any, kwargs: Any, *, quiet: bool) -> Reaction:
        """A call that the tape takes whole. With `quiet`, so does a deep audit."""
        if not self._hears() or not self.listener.on or not (quiet or self._taping()):
            return None
        self.listener.switch(False)
        try:
            if in_transform():
                return self._span(quiet=True)
            taped = self._taping()
            if taped and self._recorder.early:
                weights = list(target.parameters()) if isinstance(target, nn.Module) else []
                taped = has_gradients((args, kwargs, weights[:64]))
                quiet |= not taped
            entry = self._recorder.begin_call(CALL, target, args, kwargs) if taped else None
            then = self._deep.opaque_call(target, args, kwargs)
        except Exception:
            self._listen()
            raise
        return self._span(quiet=quiet, entry=entry, then=then)

    def unheard_call(self, args: Any, kwargs: Any) -> Reaction:
        return self._span(quiet=True) if self.listener.on and self._hears() else None

    def next_batch(self, args: Any, kwargs: Any) -> Reaction:
        """A batch that is fetched before backward is no part of the loss, but may overwrite one."""
        if not self.listener.on or not self._hears():
            return None
        self._loading += 1

        def finish(_result: Any, _error: BaseException | None) -> None:
            self._loading -= 1

        return self._span(quiet=False, then=finish)

    def _operation(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        name = calls.name_of(function)
        if name is None or threading.get_ident() != self._thread:
            return None
        if in_transform():
            return None
        deep = self._deep.operation(function, name, args, kwargs) if self._deep.running else None
        taped = None
        if self._loading:
            self._recorder.note_write(calls.written(function, name, args, kwargs))
        elif self._taping():
            self._lost_loss.operation(name, args)
            taped = self._recorder.begin_operation(function, name, args, kwargs)

        def finish(result: Any, error: BaseException | None) -> None:
            if error is None and deep is not None:
                deep(result)
            if error is None and taped is not None:
                taped(result)

        return finish

    def module_call(self, args: Any, kwargs: Any) -> Reaction:
        module = args[0]
        if self.model_of(module):
            return None
        compiled = is_compiled(module)
        if compiled and self.model_of(compiled_inside(module)):
            return self.unheard_call(args, kwargs)
        quiet = compiled or isinstance(module, torch.jit.ScriptModule)
        return self._opaque(module, args[1:], kwargs, quiet=quiet)

    def fast_path_call(self, args: Any, kwargs: Any) -> Reaction:
        module = args[0]
        return self._opaque(module.forward, args[1:], kwargs, quiet=not module.training)

    def function_apply(self, args: Any, kwargs: Any) -> Reaction:
        if self._taping() or not self._hears() or in_transform():
            return self._opaque(args[0].apply, args[1:], kwargs, quiet=False)
        with no_function_modes():
            then = self._deep.opaque_call(args[0], args[1:], kwargs)
        return self._span(quiet=False, then=then)

    def compiled_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        recorder = self._recorder
        if self.listener.on:
            return self._opaque(function, args, kwargs, quiet=True)
        idle = recorder.open is None and not self._quiet and not self._updating
        if not (idle and self._hears() and self._records and torch.is_grad_enabled()):
            return None
        if function in self._without_models:
            return None
        # A compiled function may hold the call of the model, the loss, or the whole step.
        recorder.drop_spent()
        entry = recorder.begin_call(CALL, function, args, kwargs)

        def finish(_result: Any, _error: BaseException | None) -> None:
            if not entry.models:
                self._without_models.add(function)

        return self._span(quiet=True, entry=entry, then=finish)

    def enter_saving_hooks(self, args: Any, kwargs: Any) -> Reaction:
        return self._deep.saving_hooks(args[0]) if self.listener.on and self._hears() else None
