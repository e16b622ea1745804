"""Drives a real `gradaudit serve` with simulated nodes. docs/auditor.md explains each figure.

The last line of output is a JSON object of the figures, by the number of ranks.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import queue
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
from archive import time_queries
from from_tests import Postgres, find_binaries, self_signed
from messages import LAYERS, LAYERS_SECONDS, RANKS_PER_NODE, fault, identity
from nodes import Job, simulate

from gradaudit.report.pacing import report_seconds
from gradaudit_auditor.config import Limits
from gradaudit_auditor.queries import open_auditor
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import Batch, Bundle
from gradaudit_protos.v1.ingest_pb2_grpc import IngestStub

GRADAUDIT = [str(Path(sys.executable).with_name("gradaudit"))]
NODES_PER_PROCESS = 8192
PATIENCE_SECONDS = 600
PHASES = ("steady", "faults", "scrapes", "storm", "restart")
_BYSTANDER_PAUSE_SECONDS = 0.25
# All the wrappers of a job together ask for its incidents this often, each on a new connection.
_POLL_SECONDS = 0.1
# By the number of ranks.
TARGETS = {
    16_384: {
        "cores": 0.25,
        "rss_mb": 512,
        "incident_p99_s": 1,
        "storm_s": 5,
        "bystander_s": 2,
        "reconnect_s": 10,
    },
    131_072: {"cores": 1, "rss_mb": 2048, "storm_s": 60, "storm_peak_mb": 2048},
}


def wait_for(what: str, condition: Callable[[], object], pause: float) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)


class Auditor:
    def __init__(self, folder: Path, db: str, *, ranks: int, tls: bool) -> None:
        with (
            socket.create_server(("127.0.0.1", 0)) as one,
            socket.create_server(("127.0.0.1", 0)) as two,
        ):
            self.address, self._metrics = (f"127.0.0.1:{s.getsockname()[1]}" for s in (one, two))
        self._ready = folder / "address"
        self._flags = ["--db", db, "--limit", f"ranks={max(ranks + 1, Limits().ranks)}"]
        secrets, cert = {"TOKEN": "report", "READ_TOKEN": "read"}, ""
        if tls:
            cert, key = self_signed(folder)
            secrets |= {"TLS_CERT": cert, "TLS_KEY": key}
        self._secrets = {f"GRADAUDIT_{name}": value for name, value in secrets.items()}
        self.reporting = Credentials(token="report", tls_ca=cert)
        self.reading = Credentials(token="read", tls_ca=cert)
        self.start()

    def start(self) -> None:
        self._ready.unlink(missing_ok=True)
        options = ["--listen", self.address, "--metrics", self._metrics, *self._flags]
        self.process = psutil.Popen(
            [*GRADAUDIT, "serve", *options, "--address-file", self._ready],
            stdout=subprocess.DEVNULL,
            env=os.environ | self._secrets,
            # Linux shares the CPU by session, and the auditor is not one of the simulated nodes.
            start_new_session=True,
        )
        wait_for("the auditor", lambda: self._ready.exists() or self.process.poll(), 0.01)
        if self.process.returncode:
            raise RuntimeError("the auditor did not start")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cpu_seconds(self) -> float:
        return float(sum(self.process.cpu_times()[:2]))

    def rss_mb(self) -> int:
        return int(self.process.memory_info().rss >> 20)

    def peak_mb(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) >> 10

    def scrape(self) -> bytes:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._metrics}/metrics", timeout=PATIENCE_SECONDS) as answer:
            return bytes(answer.read())

    def has_connected(self, ranks: int) -> bool:
        line = f'gradaudit_ranks{{run="bench",state="connected"}} {float(ranks)}'
        return line.encode() in self.scrape()


class World:
    """The processes that simulate the nodes."""

    def __init__(self, job: Job) -> None:
        context, size = multiprocessing.get_context("spawn"), job.world_size // RANKS_PER_NODE
        self._pipes, self._processes = [], []
        for first in range(0, size, NODES_PER_PROCESS):
            numbers = range(first, min(size, first + NODES_PER_PROCESS))
            ours, theirs = context.Pipe()
            process = context.Process(target=simulate, args=(theirs, numbers, job))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def all(self, method: str, *arguments: object) -> None:
        for pipe in self._pipes:
            pipe.send((method, arguments))
        for pipe in self._pipes:
            if not pipe.poll(PATIENCE_SECONDS):
                raise TimeoutError(f"gave up waiting for the nodes: {method}")
            pipe.recv()

    def originate(self, rank: int, round: int) -> None:
        pipe = self._pipes[rank // RANKS_PER_NODE // NODES_PER_PROCESS]
        pipe.send(("originate", (rank, round)))
        pipe.recv()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


class Bystander:
    """Another run on the same auditor, of one rank that has one fault after another."""

    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self._queries = open_auditor(auditor.address, auditor.reading, timeout=PATIENCE_SECONDS)
        self._batches: queue.SimpleQueue[Bundle | None] = queue.SimpleQueue()
        self._channel = auditor.reporting.open_channel(auditor.address)
        self._call = IngestStub(self._channel).Stream(
            iter(self._batches.get, None), metadata=auditor.reporting.metadata(auditor.address)
        )
        self._batches.put(Bundle(batches=[Batch(rank=identity(0, 1, "bystander"))]))
        self._round = 0
        self.time_a_fault()

    def time_a_fault(self) -> tuple[float, float]:
        """Until a query gives it: the seconds on the clock, and those of the auditor's CPU."""

        def shows() -> bool:
            found = self._queries.incidents(run_id="bystander", limit=1).incidents
            return any(each["step"] == self._round for each in found)

        self._round += 10
        started, spent = time.monotonic(), self._auditor.cpu_seconds()
        batch = Batch(findings=[fault(self._round, line=self._round)])
        self._batches.put(Bundle(number=self._round, batches=[batch]))
        wait_for("the other run's incident", shows, 0.05)
        return time.monotonic() - started, self._auditor.cpu_seconds() - spent

    def close(self) -> None:
        self._batches.put(None)
        self._channel.close()
        self._queries.close()


class Trial:
    """One size, through every phase."""

    def __init__(self, size: int, auditor: Auditor, world: World, faults: int) -> None:
        self._size, self._auditor, self._world, self._faults = size, auditor, world, faults
        self._queries = open_auditor(auditor.address, auditor.reading, timeout=PATIENCE_SECONDS)
        # The step, origins and receivers of each incident that the run must have.
        self._expected: list[tuple[int, int, int]] = []

    def run(self, phases: Collection[str]) -> dict[str, float]:
        self._world.all("start", report_seconds(self._size) / 2)
        wait_for("all ranks", lambda: self._auditor.has_connected(self._size), 1)
        figures: dict[str, float] = {}
        steps = (self._steady, self._single_faults, self._scrapes, self._storm, self._restart)
        for step in (step for name, step in zip(PHASES, steps, strict=True) if name in phases):
            measured = {name: round(value, 3) for name, value in step().items()}
            self._check_incidents()
            print(f"{self._size:>6} ranks: {measured}", flush=True)
            figures |= measured
        self._queries.close()
        return figures

    def _steady(self) -> dict[str, float]:
        auditor = self._auditor
        time.sleep(5)
        started, spent = time.monotonic(), auditor.cpu_seconds()
        seconds = max(LAYERS_SECONDS, 2 * report_seconds(self._size))
        for poll in range(round(seconds / _POLL_SECONDS)):
            with open_auditor(auditor.address, auditor.reading, timeout=PATIENCE_SECONDS) as fresh:
                fresh.incidents(run_id="bench")
            time.sleep(max(0, started + (poll + 1) * _POLL_SECONDS - time.monotonic()))
            if time.monotonic() - started >= seconds:
                break
        cores = (auditor.cpu_seconds() - spent) / (time.monotonic() - started)
        rss_mb = auditor.rss_mb()
        if self._queries.history("bench")[0]["layers"]["modules"] != LAYERS:
            raise RuntimeError("the layers' history was not stored")
        return {"cores": cores, "rss_mb": rss_mb}

    def _single_faults(self) -> dict[str, float]:
        latencies = []
        for round in range(10, 10 * self._faults + 10, 10):
            rank, started = random.randrange(self._size), time.monotonic()
            self._world.originate(rank, round)
            wait_for("an incident", lambda: self._newest(round, 1), 0.005)  # noqa: B023
            latencies.append(time.monotonic() - started)
            if round == 10:
                self._world.all("receive", rank, round)
            self._expected.append((round, 1, self._size - 1 if round == 10 else 0))
            time.sleep(0.02)
        self._world.all("committed")
        latencies.sort()
        return {
            "incident_p50_s": latencies[self._faults // 2],
            "incident_p99_s": latencies[math.ceil(0.99 * self._faults) - 1],
        }

    def _scrapes(self) -> dict[str, float]:
        seconds = []
        for _ in range(10):
            time.sleep(0.2)
            started = time.monotonic()
            size = len(self._auditor.scrape())
            seconds.append(time.monotonic() - started)
        return {"scrape_s": max(seconds), "scrape_kb": size / 1000}

    def _storm(self) -> dict[str, float]:
        auditor = self._auditor

        def until_it_is_over() -> None:
            self._world.all("committed")
            wait_for("the whole incident", lambda: self._newest(100_000, self._size), 0.05)

        with contextlib.closing(Bystander(auditor)) as bystander, ThreadPoolExecutor() as threads:
            # Simulated nodes take turns to send. This way the auditor finds all reports waiting.
            auditor.process.suspend()
            self._world.all("storm", 100_000)
            started, spent = time.monotonic(), auditor.cpu_seconds()
            auditor.process.resume()
            over, waits = threads.submit(until_it_is_over), [bystander.time_a_fault()]
            while wait([over], _BYSTANDER_PAUSE_SECONDS).not_done:
                waits.append(bystander.time_a_fault())
            over.result()
            seconds, spent = time.monotonic() - started, auditor.cpu_seconds() - spent
        self._expected.append((100_000, self._size, 0))
        return {
            "storm_s": seconds,
            "storm_cpu_s": spent,
            "storm_peak_mb": auditor.peak_mb(),
            "bystander_faults": len(waits),
            "bystander_first_s": waits[0][0],
            "bystander_s": max(seconds for seconds, _ in waits),
            "bystander_cpu_s": max(spent for _, spent in waits),
        }

    def _restart(self) -> dict[str, float]:
        started = time.monotonic()
        self._auditor.kill()
        self._auditor.start()
        wait_for("all ranks", lambda: self._auditor.has_connected(self._size), 0.5)
        seconds = time.monotonic() - started
        self._queries.close()
        return {
            "reconnect_s": seconds,
            "reconnect_cpu_s": self._auditor.cpu_seconds(),
            "reconnect_peak_mb": self._auditor.peak_mb(),
        }

    def _newest(self, step: int, origins: int) -> bool:
        return any(
            (one["step"], len(one["origin_ranks"]), one["diagnosing"]) == (step, origins, False)
            for one in self._queries.incidents(run_id="bench", limit=1).incidents
        )

    def _check_incidents(self) -> None:
        found = sorted(
            (each["step"], len(each["origin_ranks"]), each["received_count"])
            for each in self._queries.all_incidents(run_id="bench")
        )
        if found != self._expected:
            raise RuntimeError(
                f"incidents were lost or made up: {set(found) ^ set(self._expected)}"
            )


def measure(size: int, options: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        db = f"{name}/auditor.db"
        if not options.sqlite:
            binaries = find_binaries() or sys.exit("this needs PostgreSQL's initdb, or --sqlite")
            db = stack.enter_context(contextlib.closing(Postgres(binaries))).new_database()
        auditor = Auditor(Path(name), db, ranks=size, tls=not options.no_tls)
        stack.callback(auditor.kill)
        job = Job(size, auditor.address, auditor.reporting, epoch=time.time())
        world = stack.enter_context(contextlib.closing(World(job)))
        return Trial(size, auditor, world, options.faults).run(options.phases)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=list(TARGETS))
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    parser.add_argument("--faults", type=int, default=200, help="in the phase `faults`")
    parser.add_argument("--stored", type=int, default=1_000_000, help="incidents; 0 skips queries")
    parser.add_argument("--sqlite", action="store_true", help="not a throwaway PostgreSQL")
    parser.add_argument("--no-tls", action="store_true")
    options = parser.parse_args()
    if any(size < 1 or size % RANKS_PER_NODE for size in options.ranks):
        parser.error(f"--ranks must be multiples of {RANKS_PER_NODE}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    for name in [name for name in os.environ if name.startswith("GRADAUDIT_")]:
        del os.environ[name]
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most < (needed := max([0, *options.ranks]) // RANKS_PER_NODE + 200):
        sys.exit(f"this needs {needed} open files, and `ulimit -Hn` allows {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    figures = {size: measure(size, options) for size in options.ranks}
    if options.stored:
        with tempfile.TemporaryDirectory() as name:
            medians = time_queries(GRADAUDIT, Path(name) / "archive.db", options.stored)
        print(f"{options.stored:,} incidents: {medians}")
    missed = [
        f"{name} at {size:,} ranks"
        for size, measured in figures.items()
        for name, target in TARGETS.get(size, {}).items()
        if measured.get(name, 0) > target
    ]
    print(f"missed: {', '.join(missed)}" if missed else "every measured figure meets its target")
    print(json.dumps(figures))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
