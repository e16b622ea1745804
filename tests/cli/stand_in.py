"""Plays ranks without torch, for tests in which torch is not the point."""

import atexit
import os
import select
import sys
import time
import uuid
from typing import Any

from gradaudit.options import Options
from gradaudit.report.spool import Spool
from gradaudit.report.wrapper_line import WrapperLine
from gradaudit.run_dir.launch import Launch
from gradaudit_protos.v1 import ingest_pb2 as wire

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
        self._line = WrapperLine(launch)
        first = wire.Batch(rank=self.identity, agent_errors=agent_errors)
        self._line.send(wire.Bundle(batches=[first], note={"auditor": self.options.auditor}))
        self._made = 0
        atexit.register(self._say_goodbye)

    def _say_goodbye(self) -> None:
        last = wire.Batch(findings_made={self.identity.process_id: self._made}, goodbye=True)
        bundle = wire.Bundle(number=self._made + 1, batches=[last], note={"last_words": last})
        bundle.note.last_words.rank.CopyFrom(self.identity)
        self._line.send(bundle)

    def spool(self, step: int = 3, *, held: bool = False, **fields: Any) -> None:
        """Make a finding that never reaches the wrapper."""
        self._made += 1
        spool = Spool(self.options.dir, self.identity.process_id)
        spool.put(batch(self.identity, step, **fields), held=held)

    def send(self, step: int = 3, **fields: Any) -> None:
        """Make a finding, and wait until an auditor has committed it."""
        self._made += 1
        made = batch(self.identity, step, **fields)
        made.ClearField("rank")
        self._line.send(wire.Bundle(number=self._made, batches=[made]))
        while self._line.receipt.committed < self._made and not self._line.ended:
            select.select([self._line.socket], [], [])
            self._line.exchange()


def pause() -> None:
    """Wait until the test writes a line or closes standard input."""
    print("paused", flush=True)
    sys.stdin.readline()
