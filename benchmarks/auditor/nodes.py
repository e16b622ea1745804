"""Simulated nodes. Each has the wrapper's own queue and uplink, fed by simulated ranks."""

import asyncio
import gc
import random
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

from messages import (
    LAYERS_SECONDS,
    MODEL,
    PARAMETERS,
    RANKS_PER_NODE,
    STEP_SECONDS,
    fault,
    identity,
    layer_history,
)

from gradaudit.report.pacing import next_report
from gradaudit_cli.wrapper.relay.source import Source
from gradaudit_cli.wrapper.relay.uplink import Uplink
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import (
    ROLE_RECEIVED,
    Batch,
    Bundle,
    Finding,
    Model,
    Progress,
    Receipt,
    WeightDigests,
)

# The first node begins with this many rounds, so that the auditor's window of rounds is full.
HISTORY = 300


@dataclass(frozen=True)
class Job:
    world_size: int
    address: str
    credentials: Credentials
    # When it began to train.
    epoch: float

    def round(self) -> int:
        return HISTORY + int((time.time() - self.epoch) / STEP_SECONDS)


class Node:
    def __init__(self, number: int, job: Job) -> None:
        self.uplink = Uplink(lambda: (job.address, job.credentials))
        self._job = job
        self._ranks = range(number * RANKS_PER_NODE, (number + 1) * RANKS_PER_NODE)
        self._first = identity(self._ranks[0], job.world_size)
        self._sources: dict[int, Source] = {}
        self._reported = job.round() if number else 0
        self._layers_due = 0.0
        self._auditor_away = True

    async def run(self, delay: float) -> None:
        await asyncio.sleep(delay)
        for rank in self._ranks:
            names = PARAMETERS if rank == self._ranks[0] else []
            model = Model(key=MODEL, class_name="Net", parameter_names=names)
            self._sources[rank] = Source(self.uplink.queue, self._take_receipt, is_rank=True)
            self._send(rank, Batch(rank=identity(rank, self._job.world_size), models=[model]))
        self._report_regularly()
        await self.uplink.run()

    def publish(self, rank: int, finding: Finding, *, may_wait: bool = False) -> None:
        bundle = Bundle(number=1, batches=[Batch(findings=[finding])], note={"may_wait": may_wait})
        self._sources[rank].add(bundle, time.monotonic())

    def _send(self, rank: int, batch: Batch) -> None:
        self._sources[rank].add(Bundle(batches=[batch]), time.monotonic())

    def _take_receipt(self, receipt: Receipt) -> None:
        """As an agent does, its ranks report as soon as the auditor is back."""
        if self._auditor_away and not receipt.auditor_away:
            asyncio.get_running_loop().call_soon(self._report)
        self._auditor_away = receipt.auditor_away

    def _report_regularly(self) -> None:
        self._report()
        now = time.monotonic()
        pause = next_report(self._first, now + 0.01) - now
        asyncio.get_running_loop().call_later(pause, self._report_regularly)

    def _report(self) -> None:
        progress = None if self._auditor_away else self._progress()
        for rank in self._ranks:
            batch = Batch(progress=[progress] if progress else [])
            if progress and rank == 0 and time.monotonic() >= self._layers_due:
                batch.progress[0].layers.CopyFrom(layer_history(progress.round))
                self._layers_due = time.monotonic() + LAYERS_SECONDS
            self._send(rank, batch)

    def _progress(self) -> Progress:
        rounds = range(self._reported, self._job.round())
        self._reported = rounds.stop
        return Progress(
            model=MODEL,
            step=rounds.stop,
            round=rounds.stop,
            global_step=rounds.stop,
            rounds=rounds,
            local_norms=[1 + random.random()] * len(rounds),
            reduced_norms=[0.5] * len(rounds),
            weight_digests=range(rounds.start + 1000, rounds.stop + 1000),
            parameter_digests=[
                WeightDigests(round=number, parameters=bytes(2 * len(PARAMETERS)))
                for number in rounds
                if number % 100 == 0
            ],
        )


class Crowd:
    """The nodes of one process. The benchmark calls these methods through a pipe."""

    def __init__(self, numbers: range, job: Job) -> None:
        self._nodes = {number: Node(number, job) for number in numbers}
        self._ranks = range(numbers.start * RANKS_PER_NODE, numbers.stop * RANKS_PER_NODE)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, spread: float) -> None:
        for node in self._nodes.values():
            self._tasks.append(asyncio.create_task(node.run(random.uniform(0, spread))))

    async def originate(self, rank: int, round: int) -> None:
        self._nodes[rank // RANKS_PER_NODE].publish(rank, fault(round, line=round, rank=rank))

    async def receive(self, origin: int, round: int) -> None:
        for rank in self._ranks:
            finding = fault(round, 0, diagnosed=False, rank=rank)
            finding.role, finding.diagnosing = ROLE_RECEIVED, False
            if rank != origin:
                self._nodes[rank // RANKS_PER_NODE].publish(rank, finding, may_wait=True)

    async def storm(self, round: int) -> None:
        """Each revision leaves its node before the next is made, so the auditor gets both."""
        for diagnosed in (False, True):
            for rank in self._ranks:
                finding = fault(round, line=round, diagnosed=diagnosed, rank=rank)
                self._nodes[rank // RANKS_PER_NODE].publish(rank, finding)
            # The layers' history may fill the first node's socket while the auditor is suspended.
            for node in (each for number, each in self._nodes.items() if number):
                while node.uplink.queue.due <= time.monotonic():
                    await asyncio.sleep(0.01)

    async def committed(self) -> None:
        for node in self._nodes.values():
            while not node.uplink.queue.all_committed:
                if node.uplink.refusal:
                    raise RuntimeError(f"the auditor refuses: {node.uplink.refusal}")
                await asyncio.sleep(0.02)


def simulate(pipe: Connection, numbers: range, job: Job) -> None:
    async def obey() -> None:
        crowd = Crowd(numbers, job)
        while True:
            method, arguments = await asyncio.to_thread(pipe.recv)
            pipe.send(await getattr(crowd, method)(*arguments))

    # A collection would pause thousands of nodes at once, which real nodes do not do.
    gc.disable()
    asyncio.run(obey())
