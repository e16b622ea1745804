"""Lending shards in the middle of a step, to a rank whose loss will never reach backward.

Its peers are blocked in their next collective by then, so a thread answers for them. That thread
looks into the c10d store only while a step is overdue.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from gradaudit.backends.base.sharded import Sharded
from gradaudit.guard import guard
from gradaudit.model.audited import AuditedModel
from gradaudit.torch_internals.distributed import default_store

_POLL_SECONDS = 0.25
_FIRST_STEP_SECONDS = 0.5
# Ranks that ask within this time of the first share its loan.
_GATHERING_SECONDS = 0.2


class _Forward(NamedTuple):
    round: int
    began: float
    # How long it took from the forward before to this one.
    usual: float


class Standby:
    """For one model. Its weights cannot change meanwhile, since an update needs every rank."""

    def __init__(self, model: AuditedModel, backend: Sharded, attempt: str, seconds: float) -> None:
        self._model, self._backend, self._seconds = model, backend, seconds
        lenders = backend.lending_ranks()
        self._prefix = f"gradaudit/{attempt}/{model.key}/standby-{lenders[0]}"
        self._pause = _POLL_SECONDS + len(backend.ranks) / 1000
        self._forward = _Forward(model.round, time.monotonic(), _FIRST_STEP_SECONDS)
        # By round: how many loans there have been.
        self._loans: Counter[int] = Counter()
        self._in_loan = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=guard, args=(self._watch,), name="gradaudit-standby", daemon=True
        )
        self._thread.start()

    @classmethod
    def of(cls, model: AuditedModel, attempt: str, seconds: float) -> "Standby | None":
        """None where a rank has whole weights, or needs more of its peers than their shards."""
        backend = model.backend
        if isinstance(backend, Sharded) and not backend.values_cross_ranks:
            return cls(model, backend, attempt, seconds) if backend.lending_ranks() else None
        return None

    def note_forward(self) -> None:
        now = time.monotonic()
        self._forward = _Forward(self._model.round, now, now - self._forward.began)

    def close(self) -> None:
        """Return when the loan under way, if any, has ended."""
        self._closed.set()
        self._thread.join()
        self._answer()

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """Inside, the back end can borrow, unless the store is lost or this rank has asked late."""
        with self._in_loan, contextlib.ExitStack() as stack:
            with contextlib.suppress(RuntimeError, ValueError):
                store: Any = default_store()
                key = self._key()
                store.append(f"{key}/asked", f"{dist.get_rank()} ")
                time.sleep(_GATHERING_SECONDS)
                store.compare_set(f"{key}/borrowers", "", store.get(f"{key}/asked").decode())
                stack.enter_context(self._loan(key))
            yield

    def _watch(self) -> None:
        """The longer a step is overdue, the more rarely it looks."""
        longest, overdue = self._seconds / 4, 0.0
        while not self._closed.wait(self._pause + min(overdue / 8, longest)):
            forward = self._forward
            overdue = max(0.0, time.monotonic() - forward.began - min(forward.usual, longest))
            if overdue:
                self._answer()

    def _answer(self) -> None:
        with self._in_loan, contextlib.suppress(RuntimeError, ValueError):
            key, in_a_step = self._key(), self._forward.round == self._model.round
            if in_a_step and default_store().check([f"{key}/borrowers"]):
                with self._loan(key):
                    pass

    def _key(self) -> str:
        current = self._model.round
        return f"{self._prefix}/{current}/{self._loans[current]}"

    def _loan(self, key: str) -> contextlib.AbstractContextManager[None]:
        self._loans[self._model.round] += 1
        borrowers = list(map(int, default_store().get(f"{key}/borrowers").split()))
        return self._backend.loan(key, borrowers, self._seconds)
