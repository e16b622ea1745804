"""Whether this process is ending on a failure."""

import sys
from typing import Any


class ExitWatch:
    def __init__(self) -> None:
        # `sys.exit` has been called with a status other than 0 since `begin`.
        self.failed = False
        self._original: Any = None

    def begin(self) -> None:
        """Python keeps no record of the status, and scripts often log an error and exit."""
        if self._original is None:
            original = self._original = sys.exit

            def exit(status: Any = None) -> Any:
                self.failed |= bool(status)
                original(status)

            sys.exit = exit

    def end(self) -> None:
        if self._original is not None:
            sys.exit, self._original = self._original, None

    def uncaught(self) -> BaseException | None:
        """The error that ends the process. A `multiprocessing` child is still handling it."""
        error = sys.exc_info()[1]
        if error is None and not self.is_interactive():
            error = getattr(sys, "last_value", None)
        return error if isinstance(error, Exception) else None

    @staticmethod
    def is_interactive() -> bool:
        """There an error ends only the cell."""
        return hasattr(sys, "ps1")
