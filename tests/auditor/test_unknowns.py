"""What a run's document says is unknown, and what an auditor does not conclude from silence."""

import contextlib
import sqlite3

import pytest

from auditor.harness import wait_for
from auditor.reports import Job, idle, origin, progress
from gradaudit_auditor.offline import import_batches
from gradaudit_auditor.queries import open_database, open_files
from gradaudit_auditor.store.writer import Store
from gradaudit_protos.v1.ingest_pb2 import RunEnd

JOB = Job(2)


def unknown(source) -> list[tuple[str, list[int]]]:
    (run,) = source.runs()
    assert run["complete"] == (not run["unknown"])
    return [(entry["reason"], entry["ranks"]) for entry in run["unknown"]]


@pytest.mark.parametrize(
    ("last_words", "expected"),
    [
        ({"goodbye": True}, []),
        ({"goodbye": True, "dropped": {"queue_full": 9}}, []),
        (None, [("never_reported", [1])]),
        ({}, [("unconfirmed", [1])]),
        ({"goodbye": True, "findings_made": {"p": 1}}, [("findings_missing", [1])]),
        ({"goodbye": True, "dropped": {"spool_full": 1}}, [("findings_dropped", [1])]),
        ({"goodbye": True, "agent_errors": 1}, [("agent_errors", [1])]),
        ({"goodbye": True, "not_audited": ["a detector is off"]}, [("not_audited", [])]),
    ],
)
def test_only_every_ranks_goodbye_with_nothing_amiss_is_complete(tmp_path, last_words, expected):
    parts = [
        [JOB.batch(0, goodbye=True)],
        [] if last_words is None else [JOB.batch(1, **last_words)],
    ]
    files = [tmp_path / "0.db", tmp_path / "1.db"]
    for path, batches in zip(
        [*files, tmp_path / "all.db"], [*parts, parts[0] + parts[1]], strict=True
    ):
        import_batches(path, batches, RunEnd(run_id="run"))
    assert unknown(open_database(tmp_path / "all.db")) == unknown(open_files(files)) == expected


def test_a_finding_that_arrives_after_its_goodbye_completes_the_run(db):
    import_batches(db, [Job(1).batch(0, goodbye=True, findings_made={"p": 1})])
    import_batches(db, [Job(1).batch(0, origin(3))])
    with open_database(db) as source:
        assert unknown(source) == []


def test_a_running_job_is_not_complete_yet(start, sqlite):
    auditor = start(sqlite)
    auditor.stream(JOB.batch(0))
    (run,) = wait_for(auditor.queries.runs)
    assert (run["complete"], run["unknown"]) == (None, [])


def test_a_run_of_an_older_release_is_judged_by_its_counts(sqlite):
    import_batches(sqlite, [JOB.batch(0, goodbye=True), JOB.batch(1)], RunEnd(run_id="run"))
    with contextlib.closing(sqlite3.connect(sqlite, isolation_level=None)) as connection:
        connection.execute("UPDATE attempts SET summary = json_remove(summary, '$.unknown')")
    assert unknown(open_database(sqlite)) == [("unconfirmed", [])]


def test_a_second_model_moves_the_rounds_while_the_step_stands(start, sqlite):
    auditor, second = start(sqlite), Job(2)
    second.model.key = "second"
    stream = auditor.stream(JOB.batch(0, progress(range(900))))
    stream.send(second.batch(0, idle(5, 0, model="second")))
    wait_for(lambda: auditor.metric("batches_received_total") == 2)
    assert (auditor.metric("step"), auditor.metric("rounds")) == (900, 905)


def test_a_job_that_comes_back_after_hours_says_which_errors_are_old(start, sqlite):
    import_batches(sqlite, [JOB.batch(0, origin(3))])
    auditor = start(sqlite)
    assert auditor.metric("old_incidents") is None
    auditor.skew = 7 * 3600
    auditor.deliver(Job(2, attempt_id="second", attempt_started=2).batch(0, origin(5, line=9)))
    assert auditor.metric("old_incidents", kind="nonfinite", repeat="false") == 1
    assert auditor.metric("incidents_total", kind="nonfinite") == 2


def test_postgresql_frees_the_lock_of_an_auditor_that_vanished_in_a_transaction(postgres):
    url = postgres.new_database()
    import_batches(url, [JOB.batch(0, origin(3))])
    setting = "SELECT setting::int FROM pg_settings WHERE name = '{}'"
    timeout = "idle_in_transaction_session_timeout"
    with contextlib.closing(Store(url)) as store, store.database.transaction() as connection:
        for name in (timeout, "lock_timeout", "tcp_keepalives_idle", "tcp_user_timeout"):
            assert 0 < connection.exec_driver_sql(setting.format(name)).scalar() <= 30_000, name
        assert connection.exec_driver_sql(setting.format("tcp_keepalives_idle")).scalar() < 60

    vanished = Store(f"{url}?options=-c{timeout}%3D100")
    with contextlib.closing(vanished), contextlib.closing(Store(url)) as successor:
        connection = vanished.database.engine.connect()
        connection.exec_driver_sql("SELECT * FROM runs FOR UPDATE")
        assert successor.load("run", "first")[1].findings
        connection.invalidate()
