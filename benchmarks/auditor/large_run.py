"""Stores a run of a million steps, 1,000 layers and 16,384 ranks, with the auditor's own code."""

import contextlib
import json
import random
import sqlite3
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
from messages import MODEL, PARAMETERS, fault, identity, layer_history

from gradaudit_auditor.config import Limits
from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.correlate.layers import Layers
from gradaudit_auditor.ingest.attempt import Attempt
from gradaudit_auditor.store.records import Summary
from gradaudit_auditor.store.writer import Store
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Batch, Model, Onset, Progress

STEPS, RANKS = 1_000_000, 16_384
GROWING, ONSET = "layers.61.part4", 800_000
ORIGIN, LOUD, LOST = 9_001, 12_345, 77
_ROUNDS_PER_BATCH = 4096


def store_large_run(path: Path, incidents: int) -> str:
    """It has one fault and many older warnings. Returns the fault's id."""
    now, first = time.time(), identity(0, RANKS)
    attempt = Attempt(Facts.of(first), Limits(), auditor="", now=now)
    model = Model(key=MODEL, class_name="Net", parameter_names=PARAMETERS)
    steps = np.arange(STEPS)
    norms = (0.3 + 30 / np.sqrt(steps + 100)) * np.random.default_rng(0).lognormal(0, 0.1, STEPS)
    norms[::77_777] *= 20
    for start in range(0, STEPS - 8, _ROUNDS_PER_BATCH):
        rounds = range(start, min(STEPS - 8, start + _ROUNDS_PER_BATCH))
        own = norms[rounds.start : rounds.stop].tolist()
        attempt.add(first, Batch(models=[model], progress=[_progress(rounds, own, own)]), now)
    for number in range(RANKS):
        rank, finding = identity(number, RANKS), fault(STEPS - 1, 15, diagnosed=number == ORIGIN)
        if number == ORIGIN:
            finding.onset.CopyFrom(Onset(module=GROWING, step=ONSET, measure="weight_norm"))
        else:
            finding.role, finding.diagnosing = ROLE_RECEIVED, False
        local = [random.lognormvariate(2 * (number == LOUD), 0.1) for _ in range(8)]
        progress = _progress(range(STEPS - 8, STEPS), local, [0.3] * 8)
        if number == 0:
            progress.layers.CopyFrom(layer_history(STEPS, growing=GROWING, onset=ONSET))
        if number != LOST:
            attempt.connect(rank)
        attempt.add(rank, Batch(models=[model], progress=[progress], findings=[finding]), now)
    change = attempt.change(time.time(), "bench")
    assert change is not None
    change.rows.summary.incidents["gradient_spike/warning"] = incidents - 1
    with contextlib.closing(Store(str(path))) as store:
        store.write([change])
    (record,) = change.incidents
    _add_warnings(path, json.loads(record.body), incidents - 1)
    _add_healthy_twin(path)
    return record.id


def _add_healthy_twin(path: Path) -> None:
    """The run `good`, of another seed, so that a comparison has to search all of its samples."""
    layers = json.dumps(asdict(Layers.of(layer_history(STEPS, seed=1))))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "INSERT INTO runs SELECT 'good', 'good', 'good', started - 9, updated, ending"
            " FROM runs WHERE id = 'bench'"
        )
        for table in ("attempts", "ranks", "models", "observations"):
            _, *columns = (row[1] for row in database.execute(f"PRAGMA table_info({table})"))
            database.execute(
                f"INSERT INTO {table} SELECT 'good', {', '.join(columns)} FROM {table}"
                " WHERE run_id = 'bench'"
            )
        summary = Summary(state="finished", ranks=RANKS, step=STEPS).dump()
        database.execute("UPDATE attempts SET summary = ? WHERE run_id = 'good'", [summary])
        database.execute(
            "UPDATE observations SET body = ? WHERE run_id = 'good' AND subject = 'layers'",
            [layers],
        )


def _progress(rounds: range, local: list[float], reduced: list[float]) -> Progress:
    reached = {"step": rounds.stop, "round": rounds.stop, "global_step": rounds.stop}
    return Progress(model=MODEL, rounds=rounds, local_norms=local, reduced_norms=reduced, **reached)


def _add_warnings(path: Path, template: dict[str, object], count: int) -> None:
    start = time.time() - 2 * count - 600

    def row(number: int) -> tuple[object, ...]:
        id, step = f"{random.getrandbits(48):012x}", number * STEPS // count
        body = template | {"id": id, "kind": "gradient_spike", "severity": "warning", "onset": None}
        body |= dict.fromkeys(("step", "last_step"), step)
        body |= {"origin_ranks": [4000 + number % 3], "summary": "the gradient is far above usual"}
        return id, "bench", "first", "bench", "gradient_spike", start + number, json.dumps(body)

    with contextlib.closing(sqlite3.connect(path)) as database, database:
        rows = map(row, range(count))
        database.executemany("INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
