"""The runs that one auditor serves, and the loop that commits what they report.

All of it runs on the event loop, except for calls of the store, which have one thread.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from gradaudit_auditor.acknowledgements import Acknowledgement
from gradaudit_auditor.config import ServerConfig
from gradaudit_auditor.correlate.facts import Ending, Facts
from gradaudit_auditor.errors import AuditorError, BadRequestError, LimitError
from gradaudit_auditor.history import Document
from gradaudit_auditor.ingest.attempt import Attempt
from gradaudit_auditor.ingest.run import Run
from gradaudit_auditor.ingest.worker import Worker
from gradaudit_auditor.store.acknowledging import write_acknowledgement
from gradaudit_auditor.store.records import Change
from gradaudit_auditor.store.writer import Store
from gradaudit_protos.v1.ingest_pb2 import Rank

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
# While nothing waits to be stored or decided. An embedded auditor shares its cores with the job.
_IDLE_TICK_SECONDS = 1.0
_LAG_SECONDS = 0.5
# A run stays in memory and in metrics this long after its last report.
LINGER_SECONDS = 900
SUPERSEDED_SECONDS = 60
UPKEEP_SECONDS = 30
EXPORTED_HOSTS = 50
_RETRY_SECONDS = 0.5
_FROZEN_SECONDS = 30
_SET_ASIDE_SECONDS = 5
# An attempt is correlated again after this many times what its last correlation took.
_REST_RATIO = 12
# A longer gap between ticks, or wait for a turn, means that the auditor went quiet, not the ranks.
_PAUSE_SECONDS = 1.75
# More findings than this are written in several transactions, between which other runs commit.
FINDINGS_PER_COMMIT = 1024

_Waiter = asyncio.Future[str | None] | None
_Pending = tuple[Attempt, Change, _Waiter]


@dataclass(slots=True)
class Health:
    """The auditor's own counters."""

    batches: int = 0
    findings: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    commits: int = 0
    commit_seconds: float = 0
    store_errors: int = 0
    store_failure: str | None = None
    internal_errors: int = 0
    lag_seconds: float = 0
    expired_runs: int = 0
    # From the database.
    dropped: dict[str, float] = field(default_factory=dict)
    host_faults: dict[str, int] = field(default_factory=dict)
    # When the commit loop last came round, on the monotonic clock.
    turned: float = field(default_factory=time.monotonic)

    @property
    def store_up(self) -> bool:
        """A frozen database gives no error: the loop just stops."""
        return self.store_failure is None and time.monotonic() - self.turned < _FROZEN_SECONDS


class Auditor:
    def __init__(
        self, store: Store, config: ServerConfig, clock: Callable[[], float] = time.time
    ) -> None:
        self.runs: dict[str, Run] = {}
        self.streams = 0
        self.connected_ranks = 0
        self.health = Health()
        self.limits = config.limits
        self.ui_url = config.ui_url
        self.clock = clock
        self._retention = config.retention_days * 86400
        self._store = store
        self._worker = Worker("gradaudit-store")
        self.query_worker = Worker("gradaudit-query", threads=4)
        self._loading: dict[tuple[str, str], asyncio.Task[Attempt | None]] = {}
        # Resolved by the next commit of an attempt, with the failure if there was one.
        self._awaited: dict[Attempt, asyncio.Future[str | None]] = {}
        # When each attempt may next be correlated, on the monotonic clock.
        self._rested: dict[Attempt, float] = {}
        self._large_writes: dict[Attempt, asyncio.Task[None]] = {}
        self._wake = asyncio.Event()
        self._awake = clock()
        self._upkept = 0.0
        self._stopping = False
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Resume the runs that were in metrics when this auditor last ran."""
        since = self.clock() - LINGER_SECONDS
        recent = partial(self._store.recent_attempts, since, self.limits.runs)
        for run_id, attempt_id in await self._worker.run(recent):
            await self._find(run_id, attempt_id, None)
        await self._read_totals()
        self._tasks = [asyncio.create_task(loop()) for loop in (self._commit_loop, self._watch_lag)]

    async def stop(self, timeout: float) -> None:
        """Commit what is left, if the database takes it in time."""
        self._stopping = True
        self._wake.set()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._tasks[:1]), timeout)
            await asyncio.wait_for(self._worker.run(self._store.close), timeout)
        for task in self._tasks:
            task.cancel()
        self._worker.close()
        self.query_worker.close()

    async def attempt_of(self, rank: Rank) -> tuple[Run, Attempt]:
        """Find, load or begin the attempt. It stays in memory until the caller next awaits."""
        while True:
            run = self.runs.get(rank.run_id)
            if run is not None and rank.attempt_id in run.attempts:
                return run, run.attempts[rank.attempt_id]
            await self._find(rank.run_id, rank.attempt_id, rank)

    def connect(self, run: Run, attempt: Attempt, rank: Rank) -> None:
        self.check_room(run.id)
        run.connected_ranks += 1
        self.connected_ranks += 1
        if rank.rank not in attempt.facts.members:
            run.welcome()
        attempt.connect(rank)

    def disconnect(self, run: Run, attempt: Attempt, rank: int) -> None:
        run.connected_ranks -= 1
        self.connected_ranks -= 1
        attempt.disconnect(rank)

    def check_room(self, run_id: str) -> None:
        """Refuse a rank that would exceed the limit on ranks or on runs."""
        limits = self.limits
        if self.connected_ranks >= limits.ranks:
            raise LimitError("ranks", f"this auditor serves at most {limits.ranks} ranks")
        if run_id in self.runs and self.runs[run_id].connected_ranks:
            return
        if sum(run.connected_ranks > 0 for run in self.runs.values()) >= limits.runs:
            raise LimitError("runs", f"this auditor serves at most {limits.runs} runs at a time")

    def next_commit(self, attempt: Attempt) -> "asyncio.Future[str | None]":
        """Ask to commit all that the attempt holds. The future is shared: never cancel it."""
        if attempt not in self._awaited:
            self._awaited[attempt] = asyncio.get_running_loop().create_future()
            self._wake.set()
        return self._awaited[attempt]

    async def commit(self, attempt: Attempt) -> None:
        if failure := await asyncio.shield(self.next_commit(attempt)):
            raise AuditorError(failure)

    async def end_run(self, run_id: str, ending: Ending) -> None:
        ids = await self._worker.run(partial(self._store.end_run, run_id, ending, self.clock()))
        for attempt_id in ids:
            await self._find(run_id, attempt_id, None)
        run = self.runs.get(run_id)
        if run is not None:
            run.ending = ending.merged(run.ending)
            attempts = list(run.attempts.values())
            for attempt in attempts:
                attempt.end(ending)
            await asyncio.gather(*map(self.commit, attempts))

    async def acknowledge(self, incident: Document, said: Acknowledgement | None) -> None:
        await self._worker.run(partial(write_acknowledgement, self._store.database, incident, said))
        await self._read_acknowledgements([incident["run_id"]])

    async def _read_acknowledgements(self, run_ids: list[str]) -> None:
        found = await self._worker.run(partial(self._store.acknowledgements, run_ids))
        for run_id in self.runs.keys() & run_ids:
            self.runs[run_id].acknowledgements = found.get(run_id, {})

    async def _find(self, run_id: str, attempt_id: str, rank: Rank | None) -> None:
        key = (run_id, attempt_id)
        if run_id in self.runs and attempt_id in self.runs[run_id].attempts:
            return
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(run_id, attempt_id, rank))
            self._loading[key].add_done_callback(partial(self._loaded, key))
        await asyncio.shield(self._loading[key])

    def _loaded(self, key: tuple[str, str], task: "asyncio.Task[Attempt | None]") -> None:
        del self._loading[key]
        error = None if task.cancelled() else task.exception()
        if isinstance(error, AuditorError) and not isinstance(error, BadRequestError | LimitError):
            self._store_failed(error)

    async def _load(self, run_id: str, attempt_id: str, rank: Rank | None) -> Attempt | None:
        stored_run, stored = await self._worker.run(partial(self._store.load, run_id, attempt_id))
        now, owner = self.clock(), self._store.auditor
        run = self.runs.get(run_id)
        if stored is not None:
            attempt = Attempt.resume(stored, self.limits, auditor=owner, now=now)
        elif rank is not None:
            known = {*(stored_run.attempts if stored_run else ()), *(run.attempts if run else ())}
            if len(known) >= self.limits.attempts_per_run:
                raise LimitError("attempts", f"a run may have {len(known)} attempts")
            attempt = Attempt(Facts.of(rank), self.limits, auditor=owner, now=now)
        else:
            return None
        if run is None:
            label = (stored_run and stored_run.label) or self._label(attempt.facts)
            run = self.runs[run_id] = Run(run_id, label, self.limits, now)
        if stored_run is not None:
            run.recall(stored_run)
        run.attempts[attempt_id] = attempt
        return attempt

    def _label(self, facts: Facts) -> str:
        """The run's name, unless another run in metrics has it."""
        if any(run.label == facts.run_name for run in self.runs.values()):
            return f"{facts.run_name}#{facts.run_id}"
        return facts.run_name

    async def _commit_loop(self) -> None:
        ticked = 0.0
        while True:
            self.health.turned = time.monotonic()
            stopping = self._stopping
            self._wake.clear()
            tick = stopping or time.monotonic() - ticked >= TICK_SECONDS
            try:
                if self.health.store_failure:
                    await self._worker.run(self._store.reconnect)
                await self._commit(everything=tick, stopping=stopping)
                if self.health.store_failure or abs(self.clock() - self._upkept) >= UPKEEP_SECONDS:
                    await self._upkeep()
                if self.health.store_failure:
                    log.warning("the database works again")
                    self.health.store_failure = None
            except Exception as error:
                self._store_failed(error)
                while self._awaited:
                    self._awaited.popitem()[1].set_result(self.health.store_failure)
                await asyncio.sleep(0 if stopping else _RETRY_SECONDS)
            if stopping:
                return
            if tick:
                ticked = time.monotonic()
                self._evict()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), self._pause())

    def _pause(self) -> float:
        awaited = self._awaited.keys() - self._large_writes.keys()
        rests = (self._rested.get(attempt, 0) - time.monotonic() for attempt in awaited)
        idle = all(each.settled for run in self.runs.values() for each in run.attempts.values())
        return max(0.001, min([_IDLE_TICK_SECONDS if idle else TICK_SECONDS, *rests]))

    async def _commit(self, *, everything: bool, stopping: bool) -> None:
        self._notice_pause()
        if stopping:
            await asyncio.gather(*self._large_writes.values())
        attempts = list(self._awaited)
        if everything:
            attempts += [a for run in self.runs.values() for a in run.attempts.values()]
        pending: list[_Pending] = []
        for attempt in dict.fromkeys(attempts):
            started, spent = time.monotonic(), time.thread_time()
            if attempt in self._large_writes:
                continue
            if started < self._rested.get(attempt, 0) and not stopping:
                continue
            waiter = self._awaited.pop(attempt, None)
            label = self.runs[attempt.facts.run_id].label
            try:
                change = attempt.change(self.clock(), label, wanted=waiter is not None)
            except Exception:
                # A defect in one run's correlation must not stop the commits of the others.
                log.exception("cannot correlate run %r", attempt.facts.run_id)
                self._set_aside(attempt, waiter)
                continue
            self._rested[attempt] = started + min(1, _REST_RATIO * (time.thread_time() - spent))
            if change is not None and len(change.reports) > FINDINGS_PER_COMMIT and not stopping:
                write = self._write_in_parts(attempt, change, waiter)
                self._large_writes[attempt] = asyncio.create_task(write)
            elif change is not None:
                pending.append((attempt, change, waiter))
        if pending:
            await self._write(pending)

    def _set_aside(self, attempt: Attempt, waiter: _Waiter) -> None:
        """Leave out of the next commits an attempt that this auditor has failed on."""
        self.health.internal_errors += 1
        self._rested[attempt] = time.monotonic() + _SET_ASIDE_SECONDS
        if waiter is not None:
            waiter.set_result("the auditor failed on this run: see its log")

    async def _write_in_parts(self, attempt: Attempt, change: Change, waiter: _Waiter) -> None:
        ahead = partial(self._store.write_ahead, change, FINDINGS_PER_COMMIT)
        try:
            # The last write meets whatever has stopped these, and deals with it.
            with contextlib.suppress(Exception):
                while len(change.reports) - change.written_ahead > FINDINGS_PER_COMMIT:
                    if not await self._worker.run(ahead):
                        break
            await self._write([(attempt, change, waiter)])
        except Exception as error:
            self._store_failed(error)
        finally:
            del self._large_writes[attempt]
            self._wake.set()

    async def _store_all(self, pending: list[_Pending]) -> list[int | None]:
        """Write the changes together, or one by one if the database refuses a value in any."""
        try:
            return await self._worker.run(partial(self._store.write, [each[1] for each in pending]))
        except BadRequestError as refusal:
            if len(pending) > 1:
                return [(await self._store_all([each]))[0] for each in pending]
            attempt, _, waiter = pending[0]
            log.error("cannot store run %r: %s", attempt.facts.run_id, refusal)
            self._set_aside(attempt, waiter)
            return [None]

    async def _write(self, pending: list[_Pending]) -> None:
        changes = [change for _, change, _ in pending]
        started = time.monotonic()
        versions: list[int | None] = [None] * len(pending)
        try:
            versions = await self._store_all(pending)
            self.health.commits += 1
            self.health.commit_seconds += time.monotonic() - started
            if any(
                c.incidents or c.withdrawn or (c.rows.ranks and c.rows.summary.dropped)
                for c in changes
            ):
                await self._read_totals()
        finally:
            for (attempt, change, waiter), version in zip(pending, versions, strict=True):
                if version is None:
                    attempt.unsaved(change)
                    if waiter is not None and not waiter.done():
                        self.next_commit(attempt).add_done_callback(partial(_pass_on, waiter))
                else:
                    attempt.saved(change, version, self.clock())
                    if waiter is not None:
                        waiter.set_result(None)
        for (attempt, change, _), version in zip(pending, versions, strict=True):
            if version is None:
                load = partial(self._store.load, change.rows.run_id, change.rows.attempt_id)
                attempt.reconcile((await self._worker.run(load))[1])

    async def _read_totals(self) -> None:
        totals = await self._worker.run(partial(self._store.totals, EXPORTED_HOSTS))
        self.health.dropped, self.health.host_faults = totals

    async def _upkeep(self) -> None:
        self._upkept = self.clock()
        if self._retention > 0:
            before = self.clock() - self._retention
            # A long backlog is worked off over several turns, between which findings commit.
            until = time.monotonic() + 0.1
            while ids := await self._worker.run(partial(self._store.expire, before)):
                self.health.expired_runs += len(ids)
                for run_id in ids:
                    if run_id in self.runs and self._idle(self.runs[run_id]):
                        self._forget(self.runs[run_id])
                if time.monotonic() > until:
                    self._upkept = 0
                    break
        await self._read_totals()
        # Another auditor, or a command, may have written them.
        await self._read_acknowledgements(list(self.runs))

    def _evict(self) -> None:
        now = self.clock()
        idle = []
        for run in self.runs.values():
            latest = run.latest
            for id, attempt in list(run.attempts.items()):
                quiet = now - max(attempt.heard, attempt.listening_since)
                if attempt is not latest and quiet > SUPERSEDED_SECONDS and self._done(attempt):
                    run.let_go(id)
                    self._rested.pop(attempt, None)
            if self._idle(run):
                idle.append(run)
        idle.sort(key=lambda run: run.latest.heard, reverse=True)
        for place, run in enumerate(idle):
            if place >= self.limits.runs or now - run.latest.heard > LINGER_SECONDS:
                self._forget(run)

    def _done(self, attempt: Attempt) -> bool:
        busy = attempt.connected or attempt in self._awaited or attempt in self._large_writes
        return attempt.settled and not busy

    def _idle(self, run: Run) -> bool:
        return all(map(self._done, run.attempts.values()))

    def _forget(self, run: Run) -> None:
        for attempt in self.runs.pop(run.id).attempts.values():
            self._rested.pop(attempt, None)

    async def _watch_lag(self) -> None:
        while True:
            self._awake = self.clock()
            await asyncio.sleep(_LAG_SECONDS)
            self.health.lag_seconds = max(0, self.clock() - self._awake - _LAG_SECONDS)
            self._notice_pause()

    def _notice_pause(self) -> None:
        now = self.clock()
        if paused := abs(now - self._awake) > _PAUSE_SECONDS:
            self._awake = now
        for run in self.runs.values():
            if paused or run.turns.delay > _PAUSE_SECONDS:
                for attempt in run.attempts.values():
                    attempt.listening_since = now

    def _store_failed(self, error: Exception) -> None:
        expected = isinstance(error, AuditorError)
        message = str(error) if expected else "the auditor failed: see its log"
        self.health.store_errors += 1
        self.health.internal_errors += not expected
        if message != self.health.store_failure:
            log.error(
                "%s; findings wait unacknowledged", message, exc_info=None if expected else error
            )
        self.health.store_failure = message


def _pass_on(waiter: "asyncio.Future[str | None]", commit: "asyncio.Future[str | None]") -> None:
    waiter.set_result(commit.result())
