"""What stays under `--dir` and what goes: `keep`, `clean`, and what `show` says afterwards."""

import os
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from cli.harness import in_process, query
from cli.stand_in import batch, identity, site
from gradaudit.capsule.folder import CapsuleFolder, Label, fault_of
from gradaudit.report.spool import Spool
from gradaudit.run_dir.gitignore import make_ignored_folder
from gradaudit.run_dir.job_record import record_path, write_job_record
from gradaudit_auditor.offline import import_batches
from gradaudit_protos.v1 import ingest_pb2 as wire

DAY = 86_400
CAUSE = wire.Cause(phase="forward", op="div", module="pool", site=site())
FAULT = fault_of("forward", "div", "pool", CAUSE.site.file, CAUSE.site.line)


class Stock:
    """A `--dir` with real databases. Nothing here opens a capsule, so any bytes do for one."""

    def __init__(self, home: Path) -> None:
        self.home, self.dir = home, home / ".gradaudit"
        self.folder, self.database = CapsuleFolder(self.dir), self.dir / "store/node.1.db"

    def add_run(self, name: str, *, days: float = 0, notes: int = 0) -> str:
        evidence = wire.Evidence(capsule=str(self.folder.path(name)), notes=["x" * 999] * notes)
        rank = identity(0, world_size=1, run_id=name, run_name=name)
        found = batch(rank, cause=CAUSE, evidence=evidence)
        assert import_batches(self.database, [found], wire.RunEnd(run_id=name)) == 0
        with closing(sqlite3.connect(self.database)) as connection, connection:
            age = (time.time() - days * DAY, name)
            connection.execute("UPDATE runs SET updated = ? WHERE id = ?", age)
        self.add_capsule(name, name, days=days)
        return query(self.home, "incidents", "--name", name)[0]["id"]

    def add_capsule(self, name: str, run: str, *, days: float = 0, **fields) -> None:
        label = Label(run_id=run, run=run, rank=0, step=31, fault=FAULT)
        self.folder.make()
        self.folder.write_label(name, replace(label, **fields))
        self.folder.path(name).write_bytes(b"x" * 2048)
        os.utime(self.folder.path(name), (time.time() - days * DAY,) * 2)

    def capsules(self) -> set[str]:
        return {each.name for each in self.folder.stored()}

    def runs(self) -> set[str]:
        return {run["name"] for run in query(self.home, "runs")}

    def __call__(self, *arguments: object, status: int = 0) -> str:
        result = in_process(self.home, *arguments, COLUMNS="200")
        assert result.returncode == status, result.stderr
        return " ".join((result.stdout + result.stderr).split())


@pytest.fixture
def stock(tmp_path) -> Stock:
    return Stock(tmp_path)


def test_it_removes_nothing_until_told_what(stock):
    assert stock("clean") == "Nothing is stored."
    assert not stock.dir.exists()
    stock.add_run("sweep-1")
    assert "sweep-1" in (shown := stock("clean"))
    assert "capsules 2 KB" in shown
    assert "Would free 1 run and 1 capsule" in stock("clean", "--all", "--dry-run")
    assert "the nearest: sweep-1" in stock("clean", "--run", "sweep-1", "--run", "swep", status=1)
    assert "is named ''" in stock("clean", "--run", "", status=1)
    assert "an age such as" in stock("clean", "--older-than", "7", status=2)
    assert "add --run" in stock("clean", "--capsules", status=2)
    assert (stock.runs(), stock.capsules()) == ({"sweep-1"}, {"sweep-1"})


def test_it_frees_by_name_and_by_age_and_the_database_shrinks(stock):
    for name, days in (("sweep-1", 0), ("sweep-2", 9), ("old", 9), ("new", 0)):
        stock.add_run(name, days=days, notes=100)
    size = stock.database.stat().st_size
    stock("clean", "--run", "sweep-*", "--older-than", "1 week")
    assert stock.runs() == stock.capsules() == {"sweep-1", "old", "new"}
    stock("clean", "--older-than", "7d")
    stock("clean", "--run", "sweep-*")
    assert stock.runs() == stock.capsules() == {"new"}
    assert stock.database.stat().st_size < size - 500_000


def test_a_kept_capsule_stays_with_its_incident_and_its_weights(stock):
    id = stock.add_run("tuned")
    stock.add_capsule("tuned", "tuned", borrows_from="lender")
    stock.add_capsule("lender", "tuned", fault="another")
    stock.add_capsule("spare", "tuned")
    stock("keep", id)
    assert "1 kept capsule" in stock("clean", "--all")
    assert (stock.runs(), stock.capsules()) == ({"tuned"}, {"tuned", "lender"})
    assert "its capsule is kept" in stock("show", id)
    stock("keep", stock.folder.path("tuned"), "--release")
    stock("clean", "--all")
    assert (stock.runs(), stock.capsules()) == (set(), set())


def test_show_offers_what_is_left_and_says_when_and_why_the_rest_went(stock):
    id = stock.add_run("job", days=9)
    stock.add_capsule("again", "job")
    stock.add_capsule("other-fault", "job", fault="another")
    stock.add_capsule("other-run", "elsewhere")
    stock("clean", "--older-than", "7d", "--capsules")
    went = f"removed at {time.strftime('%Y', time.gmtime())}-"
    shown = stock("show", id)
    for words in (f"gradaudit replay {id}", "the same fault at step 31", went, "`gradaudit clean`"):
        assert words in shown
    assert "again.capsule is damaged" in stock("export", id, "--tensors")
    stock.folder.path("again").unlink()
    assert "gradaudit replay" not in stock("show", id)
    assert went in stock("replay", id, status=4)


def test_a_running_job_is_left_alone(stock):
    stock.add_run("live")
    with closing(sqlite3.connect(stock.database)) as connection, connection:
        running = "json_set(summary, '$.state', 'running', '$.ending', json('null'))"
        connection.execute(f"UPDATE attempts SET summary = {running}, heard = ?", (time.time(),))
    assert "run live is still running" in stock("clean", "--all")
    assert stock.runs() == stock.capsules() == {"live"}


def test_it_frees_the_spool_and_unlabelled_capsules_but_not_what_it_cannot_read(stock):
    stock.add_run("job")
    Spool(stock.dir, "process").put(batch(identity(run_id="away", run_name="away")))
    stock.folder.path(f"{'a' * 32}-0").write_bytes(b"x")
    strangers = [stock.dir / "store/node.2.db", stock.dir / "capsules/notes.txt"]
    for path in strangers:
        path.write_text("not a database, nor a capsule")
    said = stock("clean", "--all")
    assert "Freed 2 runs and 2 capsules, with 1 undelivered finding" in said
    assert "node.2.db is damaged" in said
    assert all(path.exists() for path in strangers)
    assert list(stock.dir.glob("spool/*/*")) == []


def test_it_removes_no_file_that_gradaudit_did_not_write(stock):
    stock.add_run("job")
    write_job_record(stock.dir, "job", "job", "attempt")
    (abandoned := stock.dir / "capsules/.gradaudit-abcd1234.partial").touch()
    strangers = {
        "job-records/results.json": '{"run_id": "job", "run": "job", "accuracy": 0.9}',
        "job-records/list.json": "[]",
        "capsules/my-copy.capsule": "x",
        "capsules/.download.partial": "x",
        "spool/mine/notes.finding": "x",
        **{f"capsule-labels/{number}.json": "{}" for number in range(1002)},
    }
    for name, text in strangers.items():
        (stock.dir / name).parent.mkdir(parents=True, exist_ok=True)
        (stock.dir / name).write_text(text)
    for path in (abandoned, stock.dir / "capsules/.download.partial"):
        os.utime(path, (0, 0))
    assert "Freed 1 run and 1 capsule" in stock("clean", "--all")
    assert {name: (stock.dir / name).read_text() for name in strangers} == strangers
    assert not (abandoned.exists() or record_path(stock.dir, "attempt").exists())


def test_git_is_told_to_ignore_only_what_is_ours(tmp_path):
    make_ignored_folder(tmp_path / "own/capsules")
    make_ignored_folder(tmp_path / "own/store")
    make_ignored_folder(tmp_path / "capsules")
    rules = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob(".gitignore")}
    assert rules == {"own/.gitignore", "capsules/.gitignore"}
