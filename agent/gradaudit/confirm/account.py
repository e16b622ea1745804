"""What arrived of the job's step, and what did not."""

from collections.abc import Set
from dataclasses import dataclass, field


@dataclass(slots=True)
class Account:
    """A doubt keeps a finite step from being called `gone`.

    It has a key, and is settled by an earlier replay that reproduced the fault and has `shown` that
    key: by having the same doubt, or because what is in doubt arrived there by itself.
    """

    # What those earlier replays have shown.
    earlier: Set[str]
    # By key. One under None can never be settled.
    doubts: dict[str | None, str] = field(default_factory=dict)
    shown: set[str] = field(default_factory=set)
    # What the job's values have replaced, so that an edit of it went untested.
    hidden_edits: list[str] = field(default_factory=list)
    # Where the script's own values stand in place of the job's.
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def doubt(self, reason: str, key: str | None = None) -> None:
        self.doubts.setdefault(key, reason)
