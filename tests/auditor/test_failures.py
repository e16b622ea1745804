"""Nothing acknowledged is lost, and nothing is acknowledged that could be."""

import contextlib
import os
import random
import resource
import signal
import sqlite3
import threading
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from sqlalchemy import select

from auditor.harness import wait_for
from auditor.reports import Job, finding, origin, progress
from gradaudit_auditor.store import schema
from gradaudit_auditor.store.database import Database

KILLS = 3
RANKS = 8


class BusyRank(threading.Thread):
    """Sends findings as fast as they are acknowledged, and resends what was not."""

    def __init__(self, auditor, rank, acknowledged):
        super().__init__()
        self._auditor, self._rank, self._acknowledged = auditor, rank, acknowledged

    def run(self):
        job = Job(RANKS)
        stream = self._auditor.stream(job.batch(self._rank, dropped={"queue_full": 5}))
        with contextlib.suppress(grpc.RpcError):
            while True:
                numbers = range(len(self._acknowledged), len(self._acknowledged) + 3)
                for n in numbers:
                    mutation = finding(
                        "silent_mutation", n, id=str(n), cause={"tensor": f"p{n % 5}"}
                    )
                    stream.send(job.batch(self._rank, mutation, progress([n])))
                while len(self._acknowledged) < numbers.stop:
                    self._acknowledged.update(stream.ack().committed)


def stored_findings(db):
    database = Database(db, writing=False)
    with contextlib.closing(database), database.transaction() as connection:
        rows = connection.execute(select(schema.findings.c.rank, schema.findings.c.id))
        return [tuple(row) for row in rows]


def test_kill_9_under_load_loses_and_doubles_nothing(spawn, db):
    acknowledged = [set() for _ in range(RANKS)]
    auditor = spawn(db)
    for _ in range(KILLS):
        ranks = [BusyRank(auditor, rank, acknowledged[rank]) for rank in range(RANKS)]
        goal = max(map(len, acknowledged)) + random.randint(6, 30)
        for rank in ranks:
            rank.start()
        wait_for(lambda: min(map(len, acknowledged)) >= goal)  # noqa: B023
        auditor.process.kill()
        for rank in ranks:
            rank.join()

        auditor = spawn(db)
        stored = stored_findings(db)
        assert {(rank, id) for rank in range(RANKS) for id in acknowledged[rank]} <= set(stored)
        incidents = auditor.incidents()
        assert len(incidents) == auditor.metric("incidents_total") == 5
        for incident in incidents:
            own = [rank for rank, id in stored if incident["cause"]["tensor"] == f"p{int(id) % 5}"]
            assert incident["count"] == max(map(own.count, range(RANKS)))
        assert auditor.metric("reports_dropped_total", reason="queue_full") == 5 * RANKS


def ingest_health(auditor):
    request = health_pb2.HealthCheckRequest(service="gradaudit.v1.Ingest")
    status = health_pb2_grpc.HealthStub(auditor.channel).Check(request).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


def survives_outage(auditor, begin, end):
    job = Job()
    stream = auditor.stream(job.batch(0, origin(3)))
    stream.ack()
    begin()
    stream.send(job.batch(0, origin(30, line=2)))
    acks = []
    threading.Thread(target=lambda: acks.append(stream.ack()), daemon=True).start()
    with pytest.raises(grpc.RpcError) as refusal:
        auditor.deliver(job.batch(1, origin(3)))
    assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
    wait_for(lambda: ingest_health(auditor) == "NOT_SERVING")
    stream.send(job.batch(0, progress(range(50))))
    wait_for(lambda: auditor.metric("step") == 50)
    assert (auditor.metric("store_up"), acks) == (0, [])
    end()
    assert wait_for(lambda: acks)[0].committed == {"nonfinite-30": 2}
    assert [incident["step"] for incident in auditor.incidents()] == [30, 3]
    wait_for(lambda: ingest_health(auditor) == "SERVING")


def test_a_full_disk_holds_acknowledgements_back(spawn, sqlite):
    auditor = spawn(sqlite)
    pid = auditor.process.pid
    usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    survives_outage(
        auditor,
        lambda: resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, usual[1])),
        lambda: resource.prlimit(pid, resource.RLIMIT_FSIZE, usual),
    )


def test_postgresql_going_down_holds_acknowledgements_back(start, postgres):
    survives_outage(start(postgres.new_database()), postgres.stop, postgres.start)


def test_a_deleted_database_is_written_again_from_memory(start, sqlite):
    auditor, job = start(sqlite), Job()
    stream = auditor.stream(job.batch(0, origin(3)))
    stream.ack()
    for path in Path(sqlite).parent.glob("auditor.db*"):
        path.unlink()
    stream.send(job.batch(0, origin(30, line=2))).ack()
    assert [incident["step"] for incident in auditor.incidents()] == [30, 3]


def test_a_clock_far_ahead_changes_neither_blame_nor_the_order(start, sqlite):
    auditor, job = start(sqlite), Job()
    auditor.deliver(job.batch(1, origin(3, step=2, time=1e18)))
    auditor.deliver(job.batch(0, origin(3, time=1.0)))
    auditor.deliver(job.batch(0, origin(30, line=2, time=float("nan"))))
    assert [(one["step"], one["origin_ranks"]) for one in auditor.incidents()] == [
        (30, [0]),
        (2, [1]),
    ]


def test_old_runs_expire_and_totals_stay(start, db):
    auditor = start(db, retention_days=1)
    flaky = origin(3, verdict="not_reproduced")
    auditor.deliver(Job(run_id="old").batch(0, flaky, dropped={"spool_full": 2}))
    auditor.skew = 80_000
    auditor.deliver(Job(run_id="new").batch(0, origin(3)))
    auditor.skew = 90_000
    wait_for(lambda: auditor.metric("runs_expired_total") == 1)
    assert [run["id"] for run in auditor.queries.runs()] == ["new"]
    assert [incident["run_id"] for incident in auditor.incidents()] == ["new"]
    assert (auditor.queries.hosts(), len(stored_findings(db))) == ([], 1)
    assert auditor.metric("reports_dropped_total") == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_cleanly_and_leaves_one_plain_file(spawn, sqlite, number):
    auditor = spawn(sqlite)
    auditor.stream(Job().batch(0, progress(range(9))))
    wait_for(lambda: auditor.metric("step") == 9)
    auditor.process.send_signal(number)
    assert auditor.process.wait(30) == 0
    assert os.listdir(Path(sqlite).parent) == ["auditor.db"]
    with contextlib.closing(sqlite3.connect(sqlite)) as connection:
        assert '"step": 9' in connection.execute("SELECT summary FROM attempts").fetchone()[0]


def test_it_serves_without_the_server_extra(spawn, sqlite):
    absent = "import sys; sys.modules.update(grpc_health=None, grpc_reflection=None, psycopg=None)"
    auditor = spawn(sqlite, prelude=absent)
    auditor.deliver(Job().batch(0, origin(3)))
    assert len(auditor.incidents()) == 1
