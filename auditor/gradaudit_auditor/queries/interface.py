"""What every source of answers offers. docs/auditor.md lists the fields of each document."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

Document = dict[str, Any]
Q = TypeVar("Q", bound="Queries")

DEFAULT_LIMIT = 100
MAX_LIMIT = 1000


def name_matches(name: str, pattern: str | None) -> bool:
    """What `name_pattern` selects. A name such as `lr[0]` also matches itself."""
    return not pattern or name == pattern or fnmatchcase(name, pattern)


def is_running(run: Document) -> bool:
    return bool(run["state"] == "running")


@dataclass(frozen=True, slots=True)
class Page:
    incidents: list[Document]
    # Pass it as `page` to go on. None on the last page.
    next_page: str | None = None


class Queries(ABC):
    """Every method raises `AuditorError` on failure, and reads afresh on each call."""

    @abstractmethod
    def runs(
        self,
        *,
        name: str | None = None,
        name_pattern: str | None = None,
        run_id: str | None = None,
        limit: int = MAX_LIMIT,
    ) -> list[Document]:
        """List runs, newest first.

        Keys: id, name, state, ranks, world_size, attempt, attempts, step, global_step, started,
        updated, exit_status, incidents, errors, warnings, dropped, agent_errors, poisoned,
        skipped_steps, complete, unknown, acknowledged. The state is running, finished, failed,
        stopped, interrupted or lost.
        """

    def running(self) -> list[Document]:
        """The runs that are running, however many newer ones there are."""
        return [run for run in self.runs() if is_running(run)]

    @abstractmethod
    def incidents(
        self,
        *,
        name: str | None = None,
        name_pattern: str | None = None,
        run_id: str | None = None,
        kind: str | None = None,
        since: float | None = None,
        limit: int = DEFAULT_LIMIT,
        page: str | None = None,
    ) -> Page:
        """List incidents, newest first. `since` is in seconds since the epoch."""

    @abstractmethod
    def incident(self, id: str) -> Document:
        """Find an incident by its id or a unique prefix, or raise `NotFoundError`."""

    @abstractmethod
    def hosts(self) -> list[Document]:
        """Rank hosts by the `not_reproduced` faults born on them.

        Keys: host, faults, runs, last_time, incidents (the latest ids), and devices, a list of
        objects with device and faults.
        """

    def layers(self, run_id: str) -> list[Document]:
        """The history of each layer in a run's latest attempt that has any, most unusual first.

        Keys: module, model, and lists of one length: steps, gradient_norm, weight_norm,
        update_ratio, loss, learning_rate, loss_scale.
        """
        return []

    def history(self, run_id: str, attempt: str | None = None) -> list[Document]:
        """One for each model of the attempt, by default the latest that has a history.

        An attempt is given by its id, or by its number from 1.

        Keys: attempt, attempt_number, model, class_name, and `norms` and `layers`, which hold the
        fields of a `NormCurve` and of `Layers`, or None.
        """
        return []

    def ranks(self, run_id: str, attempt: str | None = None) -> Document | None:
        """The ranks of an attempt, given by its id or its number, or else of the latest.

        Keys: attempt, attempt_number, job (the lowest rank's script and versions), and lists by
        rank: states, hosts, devices, steps, norm_ratios. A state is connected, exited, lost or
        missing.
        """
        return None

    @abstractmethod
    def close(self) -> None: ...

    def all_incidents(
        self,
        *,
        name: str | None = None,
        name_pattern: str | None = None,
        run_id: str | None = None,
        kind: str | None = None,
        since: float | None = None,
    ) -> Iterator[Document]:
        """Go through every page."""
        token = None
        while True:
            page = self.incidents(
                name=name,
                name_pattern=name_pattern,
                run_id=run_id,
                kind=kind,
                since=since,
                limit=MAX_LIMIT,
                page=token,
            )
            yield from page.incidents
            token = page.next_page
            if token is None:
                return

    def __enter__(self: Q) -> Q:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
