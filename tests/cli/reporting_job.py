"""Two ranks with the agent's real reporter and no torch. Run it under the wrapper.

python -m cli.reporting_job [--faulty RANK] [--dies RANK] [--when MOMENT] [--gate] [--last-gate]
"""

import argparse
import os
import signal
import sys

from cli.stand_in import batch, identity, pause
from gradaudit.options import Options
from gradaudit.report.reporter import Reporter
from gradaudit.run_dir.launch import Launch
from gradaudit_protos.v1 import ingest_pb2 as wire

MOMENTS = ("before", "diagnosing", "after")
STEP = 3


def attach(number: int, world_size: int = 2, **fields: object) -> Reporter:
    options, launch = Options.from_env(), Launch.from_env()
    names = {"run_id": options.run_id or "run-id", "run_name": options.name or "train"}
    rank = identity(number, world_size=world_size, **(names | fields))
    return Reporter(rank, options, launch)


def fault(reporter: Reporter, **fields: object) -> wire.Finding:
    return batch(reporter.rank, STEP, id="", revision=0, **fields).findings[0]


def train(reporter: Reporter, *, faulty: bool, dies_at: str | None, gate: bool = False) -> None:
    def reach(moment: str) -> None:
        reporter.wait_until_spooled()
        if moment == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)

    reach("before")
    finding = fault(reporter, diagnosing=True)
    if faulty:
        reporter.publish(finding)
    reach("diagnosing")
    if faulty:
        finding.diagnosing = False
        reporter.publish(finding)
    reach("after")
    if gate:
        pause()
    reporter.close()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--faulty", type=int)
    parser.add_argument("--dies", type=int)
    parser.add_argument("--when", choices=MOMENTS, default="after")
    parser.add_argument("--gate", action="store_true", help="wait for standard input to close")
    parser.add_argument("--last-gate", action="store_true", help="the same, after the fault")
    given = parser.parse_args()
    children = []
    for number in range(2):
        if pid := os.fork():
            children.append(pid)
            continue
        reporter = attach(number)
        if given.gate:
            pause()
        dies_at = given.when if given.dies == number else None
        train(reporter, faulty=given.faulty == number, dies_at=dies_at, gate=given.last_gate)
        os._exit(0)
    failed = [pid for pid in children if os.waitpid(pid, 0)[1]]
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
