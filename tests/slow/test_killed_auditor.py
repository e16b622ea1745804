"""A real `gradaudit serve` on PostgreSQL is killed again and again, under real wrappers."""

import contextlib
import json
import os
import random
import time

from auditor.conftest import postgres  # noqa: F401
from auditor.test_failures import stored_findings
from cli.harness import GRADAUDIT, auditor, background, python, query, wait_until
from gradaudit.report.spool import spooled_files

KILLS = int(os.environ.get("AUDITOR_KILLS", "30"))
NODES, RANKS_PER_NODE = 2, 4

# Each rank makes the same findings, as fast as the auditor commits them, until it is told to stop.
JOB = f"""
    import itertools, time
    from pathlib import Path
    from cli.reporting_job import *

    def work(rank):
        reporter = attach(rank, {NODES * RANKS_PER_NODE}, host=f"node-{{sys.argv[1]}}")
        for number in itertools.count():
            while len(reporter._outbox.uncommitted()) > 100:
                time.sleep(0.05)
            if Path("stop").exists():
                break
            cause = wire.Cause(tensor=f"p{{number % 5}}")
            reporter.publish(fault(reporter, kind="silent_mutation", cause=cause))
            time.sleep(0.05)
        reporter.close()
        Path(f"made-{{rank}}").write_text(str(number))

    first = int(sys.argv[1]) * {RANKS_PER_NODE}
    for rank in range(first, first + {RANKS_PER_NODE}):
        if os.fork() == 0:
            work(rank)
            os._exit(0)
    for _ in range({RANKS_PER_NODE}):
        os.wait()
"""


def test_no_finding_is_lost_or_doubled(tmp_path, postgres):  # noqa: F811
    db, ranks = postgres.new_database(), range(NODES * RANKS_PER_NODE)
    with contextlib.ExitStack() as stack:
        address, server = stack.enter_context(auditor(tmp_path, "--db", db))
        flags = ("--auditor", address, "--run-id", "shared")
        nodes = [
            stack.enter_context(
                background(
                    tmp_path,
                    [GRADAUDIT, "exec", *flags, "--report", f"{n}.json", "--", *python(JOB), n],
                )
            )
            for n in range(NODES)
        ]
        for _ in range(KILLS):
            before = len(stored_findings(db))
            wait_until(lambda before=before: len(stored_findings(db)) > before, "more findings")
            time.sleep(random.uniform(0, 0.3))  # So that the kill falls anywhere in a commit.
            server.process.kill()
            server.process.wait()
            _, server = stack.enter_context(auditor(tmp_path, "--db", db, "--listen", address))
        (tmp_path / "stop").touch()
        assert [node.finish() for node in nodes] == [0] * NODES
        if spooled_files(tmp_path / ".gradaudit"):  # A wrapper gives its last calls 2 s.
            paste = [GRADAUDIT, "deliver", "--auditor", address]
            assert stack.enter_context(background(tmp_path, paste)).finish() == 0
        incidents = query(tmp_path, "incidents", "--auditor", address)
        (run,) = query(tmp_path, "runs", "--auditor", address)

    made = [int((tmp_path / f"made-{rank}").read_text()) for rank in ranks]
    stored = stored_findings(db)
    print(json.dumps({"kills": KILLS, "made": sum(made), "stored": len(stored)}))
    for rank in ranks:
        numbers = sorted(int(id.rpartition("-")[2]) for own, id in stored if own == rank)
        assert numbers == list(range(made[rank]))
    counts = {each["cause"]["tensor"]: each["count"] for each in incidents}
    assert counts == {f"p{n}": len(range(n, max(made), 5)) for n in range(5)}
    assert (run["complete"], run["errors"]) == (True, 5)
    assert spooled_files(tmp_path / ".gradaudit") == []
