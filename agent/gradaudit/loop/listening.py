"""When the function mode is on, and which thread it hears."""

import threading
from collections.abc import Callable
from typing import Any

from gradaudit.host.events import ROUTE, Finish, Reaction
from gradaudit.host.listener import Listener
from gradaudit.loop.deep_audits import DeepAudits
from gradaudit.watch.recorder import Recorder
from gradaudit.watch.tape import Entry


class Listening:
    def __init__(
        self,
        recorder: Recorder,
        deep: DeepAudits,
        on_operation: Callable[[Callable[..., Any], Any, Any], Reaction],
    ) -> None:
        self.in_backward = False
        # How many batches are being fetched. Only their writes matter.
        self.loading = 0
        self._recorder = recorder
        self._deep = deep
        self._on_operation = on_operation
        self._listener = Listener(on_operation)
        self._thread = threading.current_thread()
        self._thread_id = threading.get_ident()
        self._thread_has_trained = False
        # How many calls under way must not be heard, such as backward and compiled code.
        self._quiet = 0
        self._updating = False
        self._hears_modules = False

    @property
    def on(self) -> bool:
        return self._listener.on

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self._thread_id

    def hears(self) -> bool:
        """False in another thread, and for what one operation calls in its turn."""
        return threading.get_ident() == self._thread_id and not self._listener.handling

    def taping(self) -> bool:
        return self._recorder.listening and self._recorder.open is None and not self.loading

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
            self._listener = Listener(self._on_operation)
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
        if self.on_training_thread() and not ROUTE.receiver.replaying:
            wanted = self.taping() or self._deep.running or self.loading > 0
            self._listener.switch(wanted and not self._quiet and not self._updating)
            outside = self._recorder.open is None and not self._quiet
            ROUTE.hearing = self._listener.on or (self._hears_modules and outside)

    def close(self) -> None:
        self._quiet += 1
        self.refresh()
        self._listener.abandon()
        ROUTE.hearing = False

    def until_return(
        self, *, quiet: bool, entry: Entry | None = None, then: Finish | None = None
    ) -> Finish:
        """Stop hearing, or with an `entry` only taping, until the patched call ends."""
        self._quiet += quiet
        self.refresh()

        def finish(result: Any, error: BaseException | None) -> None:
            try:
                if self.on_training_thread():
                    self._listener.switch(False)
                if entry is not None:
                    self._recorder.end_call(entry, result)
                if then is not None:
                    then(result, error)
            finally:
                self._quiet -= quiet
                self.refresh()

        return finish

    def during_backward(self, then: Finish) -> Finish:
        self.in_backward = True

        def finish(result: Any, error: BaseException | None) -> None:
            self.in_backward = False
            then(result, error)

        return self.until_return(quiet=True, then=finish)

    def while_loading(self) -> Finish:
        self.loading += 1

        def finish(_result: Any, _error: BaseException | None) -> None:
            self.loading -= 1

        return self.until_return(quiet=False, then=finish)

    def unheard(self) -> Reaction:
        return self.until_return(quiet=True) if self.on and self.hears() else None
