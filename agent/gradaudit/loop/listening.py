"""When the function mode is on, and which thread it hears."""

import threading
import weakref
from typing import Any

from gradaudit.hooks.events import ROUTE, Finish, Reaction
from gradaudit.hooks.function_mode import Listener, OnOperation
from gradaudit.loop.deep_audits import DeepAudits
from gradaudit.record.recorder import Recorder
from gradaudit.record.tape import Entry
from gradaudit.record.trail import OPTIMIZER


class Listening:
    def __init__(self, recorder: Recorder, deep: DeepAudits) -> None:
        self.in_backward = False
        # How many batches are being fetched. Only their writes matter.
        self.loading = 0
        self._recorder = recorder
        self._deep = deep
        self._on_operation: OnOperation = lambda *_: None
        self._listener = Listener(self._on_operation)
        # Those left behind in threads that have trained before.
        self._abandoned: weakref.WeakKeyDictionary[threading.Thread, Listener] = (
            weakref.WeakKeyDictionary()
        )
        self._thread = threading.current_thread()
        self._thread_id = threading.get_ident()
        self._thread_has_trained = False
        # How many calls under way must not be heard, such as backward and compiled code.
        self._quiet = 0
        self._in_trailed_call = 0
        self._updating = False
        self._hears_modules = False

    def tell_operations_to(self, on_operation: OnOperation) -> None:
        self._on_operation = on_operation
        self._listener = Listener(on_operation)

    @property
    def updating(self) -> bool:
        return self._updating

    @property
    def on(self) -> bool:
        return self._listener.on

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self._thread_id

    def hears(self) -> bool:
        """False in another thread, and for what one operation calls in its turn."""
        return threading.get_ident() == self._thread_id and not self._listener.handling

    def taping(self) -> bool:
        listening = self._recorder.listening and self._recorder.open is None
        return listening and not (self.loading or self._updating)

    def trailing(self) -> bool:
        outside = self._recorder.open is None and not (self.loading or self._in_trailed_call)
        return self._recorder.trail.on and outside

    def in_operation(self) -> bool:
        return self._listener.handling

    def outside_models(self) -> bool:
        return self._recorder.open is None and not (self._quiet or self.loading)

    def idle(self) -> bool:
        """Whether the script's own loop is running, outside any model, backward or update."""
        return self.outside_models() and not self._updating

    def claim_thread(self, *, insist: bool) -> bool:
        """Follow training to this thread. Without `insist`, not away from one that still trains."""
        if not self.on_training_thread():
            taken = self._thread_has_trained and self._thread.is_alive() and not insist
            if taken or self._recorder.open is not None or self.in_backward:
                return False
            self._listener.abandon()
            self._abandoned[self._thread] = self._listener
            self._listener = Listener(self._on_operation)
            self._switch_off_own()
            self._thread, self._thread_id = threading.current_thread(), threading.get_ident()
        self._thread_has_trained = True
        return True

    def hear_modules(self, wanted: bool) -> None:
        """With no wrapper, each call of a module by the loop is heard, with the mode on or off."""
        self._hears_modules = wanted
        self.refresh()

    def enter_update(self) -> None:
        self._updating = True
        self.refresh()

    def leave_update(self) -> None:
        """A forward calls it too, since nothing reports a `step` that has raised."""
        if self._updating:
            self._updating = False
            self.refresh()

    def refresh(self) -> None:
        """It runs a dozen times in each step, so it spells out `taping` and `trailing`."""
        if threading.get_ident() != self._thread_id or ROUTE.receiver.replaying:
            return
        recorder, listener = self._recorder, self._listener
        outside = recorder.open is None and not self._quiet
        trailing = outside and recorder.trail.on and not self._in_trailed_call
        if self._updating:
            wanted = trailing and recorder.trail.stretch.name == OPTIMIZER
        else:
            anywhere = (self._deep.running or self.loading > 0) and not self._quiet
            wanted = trailing or anywhere or (outside and recorder.listening)
        if wanted or listener.on:
            listener.switch(wanted)
        ROUTE.hearing = listener.on or (self._hears_modules and outside)

    def close(self) -> None:
        self._quiet += 1
        self.refresh()
        self._listener.abandon()
        self._switch_off_own()
        ROUTE.hearing = False

    def _switch_off_own(self) -> None:
        if listener := self._abandoned.pop(threading.current_thread(), None):
            listener.switch(False)

    def until_return(
        self, *, quiet: bool, entry: Entry | None = None, then: Finish | None = None
    ) -> Finish:
        """Stop hearing, or with an `entry` only taping, until the patched call ends."""
        self._quiet += quiet
        self.refresh()

        def finish(result: Any, error: BaseException | None) -> None:
            try:
                if self._listener.on and self.on_training_thread():
                    self._listener.switch(False)
                if entry is not None:
                    self._recorder.end_call(entry, result)
                if then is not None:
                    then(result, error)
            finally:
                self._quiet -= quiet
                self.refresh()

        return finish

    def trailed(
        self, kind: str, target: Any, args: Any, kwargs: Any, then: Finish | None
    ) -> Finish:
        """Put a call on the trail, whole. Return `then`, with the end of that record added."""
        recorded = self._recorder.trail.call(kind, target, args, kwargs)
        self._in_trailed_call += 1

        def finish(result: Any, error: BaseException | None) -> None:
            self._in_trailed_call -= 1
            recorded(result, error)
            if then is not None:
                then(result, error)

        return finish

    def leave_operations(self) -> None:
        """Call it from an operation that nobody wanted."""
        self._listener.switch_off_soon()

    def during_backward(self, then: Finish) -> Finish:
        self.in_backward = True

        def finish(result: Any, error: BaseException | None) -> None:
            self.in_backward = False
            then(result, error)

        return self.until_return(quiet=True, then=finish)

    def while_loading(self) -> Finish:
        """A batch that is fetched before backward is no part of the loss, but may overwrite one."""
        heard = (self._recorder.listening and not self._recorder.early) or self._deep.running
        self.loading += heard

        def finish(batch: Any, _error: BaseException | None) -> None:
            self.loading -= heard
            self._recorder.trail.note_batch(batch)

        return self.until_return(quiet=not heard, then=finish)

    def unheard(self) -> Reaction:
        return self.until_return(quiet=True) if self.on and self.hears() else None
