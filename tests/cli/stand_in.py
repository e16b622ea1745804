"""Plays ranks without torch, for tests in which torch is not the point."""

import atexit
import os
import sys
import time
import uuid
from typing import Any

from gradaudit.options import Options
from gradaudit.report.spool import Spool
from gradaudit.run_dir.launch import Attached, Launch
from gradaudit_protos.connect import Credentials, auditor_for
from gradaudit_protos.v1 import ingest_pb2 as wire
from gradaudit_protos.v1.ingest_pb2_grpc import IngestStub

SUMMARY = "sqrt has an infinite slope at 0"


def site(line: int = 15) -> wire.Site:
    source = ["def loss_of(x):", "    spread = x.var()", "    return spread.sqrt()", ""]
    return wire.Site(
        file="train.py", line=line, function="loss_of", source=source, source_start=line - 2
    )


def identity(rank: int = 0, **fields: Any) -> wire.Rank:
    defaults = {
        "run_id": "run-id",
        "run_name": "train",
        "attempt_id": "first",
        "attempt_started": 1_800_000_000,
        "process_id": uuid.uuid4().hex,
        "world_size": 1,
        "host": "node-17",
        "device": "cpu",
        "pid": os.getpid(),
        "job": {"torch": "2.13.0", "script": "train.py"},
        "stall_seconds": 300,
        "report_seconds": 1,
    }
    return wire.Rank(rank=rank, **(defaults | fields))


def batch(rank: wire.Rank, step: int = 3, **fields: Any) -> wire.Batch:
    """A finding with the rank's identity, as the spool holds it: by default a diagnosed NaN."""
    defaults = {
        "id": uuid.uuid4().hex,
        "revision": 1,
        "kind": "nonfinite",
        "severity": "error",
        "role": wire.ROLE_ORIGIN,
        "model": "model",
        "round": step,
        "last_round": step,
        "count": 1,
        "time": time.time(),
        "summary": SUMMARY,
        "verdict": "reproduced",
        "cause": wire.Cause(phase="backward", op="SqrtBackward0", site=site(12 + step)),
    }
    model = wire.Model(key="model", class_name="Net", group_size=rank.world_size)
    finding = wire.Finding(step=step, **(defaults | fields))
    return wire.Batch(rank=rank, models=[model], findings=[finding])


class StandIn:
    """Inside a wrapped job: one rank that has attached, and says goodbye if it exits."""

    def __init__(self, rank: int = 0, agent_errors: int = 0, **fields: Any) -> None:
        launch = Launch.from_env()
        assert launch is not None
        self.launch = launch
        self.options = Options.from_env()
        names = {"run_id": self.options.run_id, "run_name": self.options.name}
        self.identity = identity(rank, **(names | fields))
        shared = ("run_id", "run_name", "attempt_id", "process_id", "rank", "world_size", "pid")
        facts = {name: getattr(self.identity, name) for name in shared}
        launch.announce(Attached(agent_errors=agent_errors, **facts))
        self._made = 0
        atexit.register(self._say_goodbye)

    def _say_goodbye(self) -> None:
        from gradaudit.report.wrapper_copies import WrapperCopies

        made = {self.identity.process_id: self._made}
        copies = WrapperCopies(self.launch, wire.Batch)
        last = wire.Batch(rank=self.identity, findings_made=made, goodbye=True)
        copies.goodbye(last, committed=False)
        copies.flush()

    def spool(self, step: int = 3, *, held: bool = False, **fields: Any) -> None:
        self._made += 1
        spool = Spool(self.options.dir, self.identity.process_id)
        spool.put(batch(self.identity, step, **fields), held=held)

    def send(self, step: int = 3, **fields: Any) -> None:
        self._made += 1
        while not (self.options.auditor or self.launch.address_file.exists()):
            time.sleep(0.02)
        addresses = self.options.auditor or self.launch.address_file.read_text()
        credentials = Credentials.from_env()
        with credentials.open_channel(auditor_for(addresses, self.identity.run_id)) as channel:
            IngestStub(channel).Deliver(
                batch(self.identity, step, **fields), timeout=60, metadata=credentials.metadata()
            )


def pause() -> None:
    """Wait until the test writes a line or closes standard input."""
    print("paused", flush=True)
    sys.stdin.readline()
