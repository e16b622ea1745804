"""Queries read what an older or a newer release stored, and change nothing as they do."""

import contextlib
import json
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

from auditor.reports import Job, origin, progress
from cli.harness import in_process, query
from gradaudit_auditor.offline import import_batches
from gradaudit_auditor.queries import open_database
from gradaudit_auditor.store import schema

NOBODY = 65534


def connect(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def rewrite(path, table, column, change):
    with connect(path) as connection:
        connection.create_function("change", 1, lambda text: json.dumps(change(json.loads(text))))
        connection.execute(f"UPDATE {table} SET {column} = change({column})")


def contents(folder):
    """Less the index of a write-ahead log, which holds no data and which readers share."""
    files = (path for path in folder.iterdir() if path.suffix != ".db-shm")
    return {path.name: data for path in files if (data := path.read_bytes())}


@contextlib.contextmanager
def read_only(folder):
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # Nothing is read-only to root.
    try:
        yield
    finally:
        os.seteuid(user)


def test_an_older_schema_is_read_and_left_as_it_is(db, monkeypatch):
    import_batches(db, [Job().batch(0, origin(3))])
    written = schema.REVISION
    monkeypatch.setattr(schema, "REVISION", f"{int(written) + 1:04}")
    with open_database(db) as queries:
        assert [incident["step"] for incident in queries.all_incidents()] == [3]
    monkeypatch.undo()
    with open_database(db) as queries:  # This would refuse a database that had been migrated.
        assert [run["errors"] for run in queries.runs()] == [1]


@pytest.mark.parametrize("disk", [contextlib.nullcontext, read_only])
@pytest.mark.parametrize("left", ["closed", "closed with a log", "in its log", "half written"])
def test_a_file_is_read_unchanged_however_its_writer_left_it(tmp_path, sqlite, left, disk):
    import_batches(sqlite, [Job().batch(0, origin(3))])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with connect(sqlite) as writer:
            if "log" in left:
                writer.execute("PRAGMA journal_mode=WAL")
            writer.execute("UPDATE runs SET name = 'committed'")
            if left == "half written":
                writer.executescript(
                    "PRAGMA cache_size=1; BEGIN; UPDATE runs SET name = 'not committed';"
                    " UPDATE findings SET payload = zeroblob(500000)"
                )
            if left.startswith("closed"):
                writer.close()
            for path in tmp_path.iterdir():
                if path.suffix != ".db-shm":
                    shutil.copy(path, folder)
        before = contents(folder)
        assert len(before) == (1 if left.startswith("closed") else 2)
        with disk(folder), open_database(folder / "auditor.db") as queries:
            assert [run["name"] for run in queries.runs()] == ["committed"]
        assert contents(folder) == before


def older(document):
    kept = ("id", "run", "run_id", "attempt", "kind", "severity", "time", "summary")
    site = {"file": "train.py", "line": 15}
    evidence = {"site": site, "stack": [site], "operands": [{"name": "x"}]}
    return {key: document[key] for key in kept} | {"evidence": evidence, "recurrences": [{}]}


def newer(document):
    words = {"kind": "new_kind", "severity": "notice", "verdict": "new_verdict", "trend": {"a": 1}}
    cause = document["cause"] | {"phase": "new_phase", "writer": "new_writer", "tokens": [1]}
    evidence = document["evidence"] | {"action": "new_action", "layers": []}
    return document | words | {"cause": cause, "evidence": evidence}


@pytest.mark.parametrize("change", [older, newer])
def test_an_incident_with_other_fields_is_listed_shown_and_exported(tmp_path, sqlite, change):
    import_batches(sqlite, [Job().batch(0, origin(3))])
    today = query(tmp_path, "show", "latest", "--db", sqlite)
    rewrite(sqlite, "incidents", "body", change)
    for command in ("incidents", "show latest"):
        assert "a nonfinite" in in_process(tmp_path, *command.split(), "--db", sqlite).stdout
    assert "train" in in_process(tmp_path, "runs", "--db", sqlite).stdout
    assert in_process(tmp_path, "export", "latest", "--db", sqlite).returncode == 0
    shown = query(tmp_path, "show", "latest", "--db", sqlite)
    assert shown.keys() == today.keys() | change(today).keys()
    assert shown["evidence"].keys() >= today["evidence"].keys()


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields | {"added_later": 1},
        lambda fields: {k: v for k, v in fields.items() if k not in ("totals", "ending", "step")},
    ],
)
def test_summaries_and_observations_with_other_fields_are_resumed(start, sqlite, change):
    job = Job(2)
    drifting = [job.batch(rank, progress(range(4), digests={3: rank + 1})) for rank in range(2)]
    import_batches(sqlite, drifting)
    for table, column in (("attempts", "summary"), ("attempts", "settings")):
        rewrite(sqlite, table, column, change)
    rewrite(sqlite, "observations", "body", change)
    with connect(sqlite) as connection:
        connection.execute("INSERT INTO observations VALUES ('run', 'first', 'new', '', 0, '{}')")
    auditor = start(sqlite)
    assert [run["errors"] for run in auditor.queries.runs()] == [1]
    auditor.deliver(job.batch(0, origin(30)))
    assert {incident["kind"] for incident in auditor.incidents()} == {"replica_drift", "nonfinite"}
