"""A value that the database refuses is no outage, and holds up nothing else."""

import contextlib
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from auditor.reports import Job, origin

# Such a fault is also counted for its host and device.
FLAKY = origin(3, verdict="not_reproduced")


def incompressible(length, seed):
    """Text of four bytes a character, of which a few hundred exceed PostgreSQL's longest key."""
    dice = random.Random(seed)
    return "".join(chr(dice.randrange(0x10000, 0x10FFFF)) for _ in range(length))


def assert_no_outage(auditor):
    assert auditor.metric("store_errors_total") == auditor.metric("internal_errors_total") == 0


def test_a_nul_in_the_first_bundle_of_a_stream_is_replaced(start, db):
    auditor, job = start(db), Job(1, run_name="a\0b", host="node\0", device="\0")
    assert auditor.stream(job.batch(0, FLAKY, goodbye=True)).ack().committed
    assert [host["host"] for host in auditor.queries.hosts()] == ["node\ufffd"]
    assert len(auditor.incidents(name="a\0b")) == 1
    assert_no_outage(auditor)


def test_a_key_that_is_too_long_is_stored_shortened(start, postgres):
    names = {name: incompressible(256, name) for name in ("host", "device", "run_name")}
    auditor, job = start(postgres.new_database()), Job(1, incompressible(200, 0), **names)
    auditor.deliver(job.batch(0, FLAKY, goodbye=True))
    (incident,) = auditor.incidents(run_id=job.run_id)
    assert incident["origin_hosts"] == [names["host"]]
    assert [host["host"][:2] for host in auditor.queries.hosts()] == ["\\U"]
    assert_no_outage(auditor)


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_text_outside_the_encoding_of_the_database_loses_no_finding(start, postgres, encoding):
    db = postgres.new_database(encoding)
    auditor, job = start(db), Job(1, "é", run_name="訓練", host="ノード")
    auditor.deliver(job.batch(0, origin(3, id="発見"), goodbye=True))
    with contextlib.suppress(grpc.RpcError):
        auditor.deliver(Job(1, "実行").batch(0))
    assert_no_outage(auditor)
    auditor.close()

    auditor = start(db)
    auditor.end("é")
    assert [each["origin_hosts"] for each in auditor.incidents()] == [["ノード"]]
    assert_no_outage(auditor)


def test_a_run_that_the_database_refuses_holds_up_no_other(start, sqlite):
    auditor = start(sqlite)
    with contextlib.closing(sqlite3.connect(sqlite)) as connection:
        connection.execute(
            "CREATE TRIGGER refuse BEFORE INSERT ON findings WHEN NEW.run_id = 'refused'"
            " BEGIN SELECT RAISE(ABORT, 'not this one'); END"
        )
    runs = ["refused", *"abcdef"]
    with ThreadPoolExecutor(len(runs)) as pool:
        refused, *others = (
            pool.submit(auditor.deliver, Job(1, run).batch(0, origin(3))) for run in runs
        )
    assert "failed on this run" in refused.exception().details()
    assert all(each.result().committed for each in others)
    assert {incident["run_id"] for incident in auditor.incidents()} == set(runs[1:])
    assert auditor.metric("store_errors_total") == 0
