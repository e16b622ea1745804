"""Simulated ranks. Each has its own connection and stream, and sends what an agent sends."""

import asyncio
import contextlib
import gc
import random
import time
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import (
    ROLE_ORIGIN,
    ROLE_RECEIVED,
    Ack,
    Batch,
    Cause,
    Evidence,
    Finding,
    LayerHistory,
    Model,
    Operand,
    Progress,
    Rank,
    Site,
    WeightDigests,
)

STEP_SECONDS = 0.5
PARAMETERS = [f"layers.{n // 10}.part{n % 10}.weight" for n in range(300)]
LAYERS = [f"layers.{n // 10}.part{n % 10}" for n in range(1000)]
# A rank's first batch has this many rounds, so that the auditor's window of rounds is full.
HISTORY = 300
MODEL = "model"
# The first rank sends the layers' history this often.
LAYERS_SECONDS = 30

_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


def report_seconds(world_size: int) -> float:
    """The agent's own rule."""
    return max(1.0, world_size / 1100)


def identity(number: int, world_size: int, run: str = "bench") -> Rank:
    return Rank(
        run_id=run,
        run_name=run,
        attempt_id="first",
        process_id=f"process-{number}",
        rank=number,
        world_size=world_size,
        host=f"node-{number // 8}",
        device=f"cuda:{number % 8} GPU-{number:032x}",
        job={"script": "train.py", "torch": "2.13.0", "python": "3.11.7"},
        stall_seconds=300,
        report_seconds=report_seconds(world_size),
    )


def layer_history(steps: int, *, growing: str = "", onset: int = 0) -> LayerHistory:
    """As large as an agent's gets: 100 samples of 1,000 layers, of which one may grow."""
    at, noise = np.linspace(0, steps - 1, 100).astype(int), np.random.default_rng(0)
    numbers = noise.lognormal(0, (0.25, 0.003, 0.2), (len(at), len(LAYERS), 3))
    numbers[:, :, 1] *= 1 + 0.3 * at[:, None] / steps
    if growing:
        numbers[:, LAYERS.index(growing), 1] *= np.exp(15 * np.maximum(0, at - onset) / steps)
    of_model = np.stack([2 + 90 / np.sqrt(at + 100), 3e-4 * (1 - at / steps), at * np.nan], axis=1)
    packed = np.hstack([numbers.reshape(len(at), -1), of_model]).astype("<f4").tobytes()
    return LayerHistory(modules=LAYERS, steps=at.tolist(), numbers=packed)


def fault(round: int, line: int, *, diagnosed: bool = True) -> Finding:
    finding = Finding(
        id=f"fault-{round}",
        revision=1,
        kind="nonfinite",
        severity="error",
        role=ROLE_ORIGIN,
        model=MODEL,
        round=round,
        last_round=round,
        step=round,
        count=1,
        time=time.time(),
        diagnosing=not diagnosed,
        summary="the gradient is not finite",
        evidence=Evidence(parameters=PARAMETERS[:8], norm_history=[1.0] * 16),
    )
    if diagnosed:
        source = ["        variation = (dx.pow(2) + dy.pow(2)).sqrt().mean()"] * 5
        site = Site(file="/home/user/project/train.py", line=line, function="loss", source=source)
        finding.revision, finding.verdict = 2, "reproduced"
        finding.summary = "sqrt has an infinite slope at 0"
        finding.cause.CopyFrom(Cause(phase="backward", op="SqrtBackward0", site=site))
        finding.evidence.stack.extend(Site(file=site.file, line=n) for n in range(6))
        finding.evidence.operands.append(Operand(name="self", shape=[8, 3, 64], dtype="float32"))
        finding.evidence.why = "The derivative of sqrt(x) is 1 / (2 sqrt(x)), and x was 0."
    return finding


@dataclass(frozen=True)
class Job:
    world_size: int
    address: str
    credentials: Credentials
    # When it began to train.
    epoch: float

    @cached_property
    def _tls(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(Path(self.credentials.tls_ca).read_bytes())

    def channel(self) -> grpc.aio.Channel:
        if self.credentials.tls_ca:
            return grpc.aio.secure_channel(self.address, self._tls, _OPTIONS)
        return grpc.aio.insecure_channel(self.address, _OPTIONS)


class SimulatedRank:
    warned = False

    def __init__(self, number: int, job: Job) -> None:
        self.number = number
        self.waiting: list[Finding] = []
        self.unacknowledged: dict[str, int] = {}
        self._job = job
        self._world_size = job.world_size
        self._layers_due = 0.0
        self._sent = 0
        self._lock = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def connect(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            try:
                return await self._open()
            except grpc.aio.AioRpcError:
                await self._channel.close()
                await asyncio.sleep(random.uniform(0.1, report_seconds(self._world_size)))

    async def _open(self) -> None:
        self._channel = self._job.channel()
        self._call: Any = self._channel.stream_stream(
            "/gradaudit.v1.Ingest/Report", Batch.SerializeToString, Ack.FromString
        )(wait_for_ready=True, metadata=self._job.credentials.metadata())
        rank = identity(self.number, self._world_size)
        names = PARAMETERS if self.number % 8 == 0 else []
        model = Model(key=MODEL, class_name="Net", parameter_names=names)
        await self.send(Batch(rank=rank, models=[model], progress=[self._progress()]))
        self._tasks = [asyncio.create_task(self._report()), asyncio.create_task(self._listen())]

    async def disconnect(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._channel.close()

    async def send(self, batch: Batch) -> None:
        self.unacknowledged.update({finding.id: finding.revision for finding in batch.findings})
        async with self._lock:
            await self._call.write(batch)

    async def hold_layers(self, until: float) -> None:
        async with self._lock:
            self._layers_due = until

    async def _report(self) -> None:
        interval = 0.95 * report_seconds(self._world_size)
        due = time.monotonic() + random.uniform(0, interval)
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            while True:
                await asyncio.sleep(due - time.monotonic())
                due += interval
                findings, self.waiting = self.waiting, []
                await self.send(Batch(progress=[self._progress()], findings=findings))

    async def _listen(self) -> None:
        with contextlib.suppress(grpc.aio.BaseError):
            while ack := await self._call.read():
                for id, revision in ack.committed.items():
                    if self.unacknowledged.get(id) == revision:
                        del self.unacknowledged[id]
        if not self.warned:
            SimulatedRank.warned = True
            print(f"rank {self.number} lost its stream: {await self._call.details()}", flush=True)
        # As an agent does, unless the benchmark disconnects it first.
        self._tasks[0].cancel()
        await self.connect(random.uniform(0.1, report_seconds(self._world_size)))

    def _progress(self) -> Progress:
        reached = HISTORY + int((time.time() - self._job.epoch) / STEP_SECONDS)
        rounds = range(self._sent, reached)
        self._sent = reached
        layers = None
        if self.number == 0 and time.monotonic() >= self._layers_due:
            layers, self._layers_due = layer_history(reached), time.monotonic() + LAYERS_SECONDS
        return Progress(
            model=MODEL,
            layers=layers,
            step=reached,
            round=reached,
            global_step=reached,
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
    """The ranks of one process. The benchmark calls these methods through a pipe."""

    def __init__(self, numbers: range, job: Job) -> None:
        self._ranks = {n: SimulatedRank(n, job) for n in numbers}

    async def connect(self, spread: float) -> None:
        ranks = self._ranks.values()
        await asyncio.gather(*(rank.connect(random.uniform(0, spread)) for rank in ranks))

    async def disconnect(self) -> None:
        await asyncio.gather(*(rank.disconnect() for rank in self._ranks.values()))

    async def originate(self, number: int, round: int) -> None:
        await self._ranks[number].send(Batch(findings=[fault(round, line=round)]))

    async def receive(self, origin: int, round: int) -> None:
        finding = fault(round, 0, diagnosed=False)
        finding.role, finding.diagnosing = ROLE_RECEIVED, False
        for rank in self._ranks.values():
            if rank.number != origin:
                rank.waiting.append(finding)

    async def hold_layers(self, until: float) -> None:
        """They are more than a suspended auditor's socket takes, and would block their stream."""
        if 0 in self._ranks:
            await self._ranks[0].hold_layers(until)

    async def storm(self, round: int) -> None:
        for diagnosed in (False, True):
            batch = Batch(findings=[fault(round, line=round, diagnosed=diagnosed)])
            await asyncio.gather(*(rank.send(batch) for rank in self._ranks.values()))

    async def acknowledged(self) -> None:
        for rank in self._ranks.values():
            while rank.waiting or rank.unacknowledged:
                await asyncio.sleep(0.02)


def simulate(pipe: Connection, numbers: range, job: Job) -> None:
    async def obey() -> None:
        crowd = Crowd(numbers, job)
        while True:
            method, arguments = await asyncio.to_thread(pipe.recv)
            pipe.send(await getattr(crowd, method)(*arguments))

    # A collection would pause thousands of ranks at once, which real ranks do not do.
    gc.disable()
    asyncio.run(obey())
