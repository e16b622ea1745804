"""Times `gradaudit incidents` on a store that holds many incidents."""

import contextlib
import json
import random
import sqlite3
import statistics
import subprocess
import time
from pathlib import Path

from messages import fault

from gradaudit_auditor.offline import import_batches
from gradaudit_protos.kinds import KINDS
from gradaudit_protos.v1.ingest_pb2 import Batch, Rank

_PER_RUN = 10
_REPEATS = 5


def fill(path: Path, count: int) -> str:
    """Store copies of one real incident under many ids, runs and kinds. Returns one id."""
    rank = Rank(run_id="seed", run_name="seed", attempt_id="first", world_size=8, host="node-0")
    import_batches(path, [Batch(rank=rank, findings=[fault(3, 15)])])
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(
            "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-500000"
        )
        seed, body = database.execute("SELECT id, body FROM incidents").fetchone()
        start = time.time() - count

        def row(number: int) -> tuple[object, ...]:
            id, run = f"{random.getrandbits(48):012x}", f"run-{number // _PER_RUN}"
            kind = KINDS[number % len(KINDS)]
            text = body.replace(seed, id).replace("seed", run).replace("nonfinite", kind)
            return id, run, "first", run, kind, start + number, text

        database.executemany(
            "INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?)", map(row, range(count - 1))
        )
        numbers = range(0, count, _PER_RUN)
        runs = [(f"run-{number // _PER_RUN}", start + number) for number in numbers]
        database.executemany("INSERT INTO runs VALUES (?1, ?1, ?1, ?2, ?2, NULL)", runs)
        database.executemany(
            "INSERT INTO attempts SELECT ?, id, version, auditor, ?, settings, summary"
            " FROM attempts WHERE run_id = 'seed'",
            runs,
        )
        database.commit()
    return str(seed)


def time_queries(command: list[str], path: Path, count: int) -> dict[str, float]:
    """The median wall time of each query, from the command's start to its exit."""
    id = fill(path, count)
    queries = {
        "incidents": ["incidents"],
        "incidents --json": ["incidents", "--json"],
        "incidents --name": ["incidents", "--json", "--name", "run-7"],
        "incidents --kind": ["incidents", "--json", "--kind", "rank_stall"],
        "show": ["show", id, "--json"],
    }
    medians = {}
    for name, arguments in queries.items():
        seconds = []
        for _ in range(_REPEATS):
            started = time.monotonic()
            answer = subprocess.run(
                [*command, *arguments, "--db", path], check=True, capture_output=True
            ).stdout
            seconds.append(time.monotonic() - started)
            if not (json.loads(answer) if "--json" in arguments else answer):
                raise RuntimeError(f"gradaudit {name} found nothing")
        medians[name] = round(statistics.median(seconds), 3)
    return medians
