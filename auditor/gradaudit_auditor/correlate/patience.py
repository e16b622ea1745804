"""How long correlation waits for reports that are still due."""

from dataclasses import dataclass


@dataclass(slots=True)
class Patience:
    # On the auditor's clock.
    now: float
    # No more reports are expected.
    closed: bool
    # The earliest time at which an answer would change with no new report.
    deadline: float | None = None

    def waits(self, since: float, seconds: float) -> bool:
        return not self.closed and self.waits_even_if_closed(since, seconds)

    def waits_even_if_closed(self, since: float, seconds: float) -> bool:
        # A time in the future means that the auditor's clock was set back.
        if not since - 1 <= self.now < since + seconds:
            return False
        self.deadline = min(since + seconds, self.deadline or since + seconds)
        return True
