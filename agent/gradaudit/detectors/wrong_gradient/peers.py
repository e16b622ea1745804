"""Notes that ranks leave for each other in the c10d store. Nobody waits for one."""

import json
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from gradaudit.detectors.base.context import Context
from gradaudit.torch_internals.distributed import default_store, has_process_group

# Only so many ranks of a group take part.
MOST_RANKS = 8


class Notes:
    def __init__(self, context: Context, subject: str) -> None:
        self._prefix = f"gradaudit/{context.reporter.rank.attempt_id}/{subject}"
        self._store: Any = default_store()
        self.rank = dist.get_rank()

    @classmethod
    def of(cls, context: Context, subject: str) -> "Notes | None":
        return cls(context, subject) if has_process_group() else None

    def leave(self, value: Any) -> None:
        self._store.set(f"{self._prefix}/{self.rank}", json.dumps(value))

    def read(self, ranks: Iterable[int]) -> list[Any] | None:
        """None until each of these has left its note, and once the store is gone."""
        keys = [f"{self._prefix}/{rank}" for rank in ranks]
        try:
            return (
                [json.loads(self._store.get(k)) for k in keys] if self._store.check(keys) else None
            )
        except RuntimeError:
            return None
