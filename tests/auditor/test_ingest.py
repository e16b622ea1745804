"""From gRPC to the database and back, on both databases."""

import json

import pytest

from auditor.harness import wait_for
from auditor.reports import Job, idle, origin, progress, received, site, undiagnosed, waiter
from gradaudit_auditor.errors import AuditorError, NotFoundError
from gradaudit_auditor.offline import import_batches
from gradaudit_auditor.queries import open_database
from gradaudit_protos.v1.ingest_pb2 import RunEnd


def test_a_fault_is_one_incident_that_keeps_its_id_as_it_is_diagnosed(start, db):
    auditor, job = start(db), Job()
    stream = auditor.stream(job.batch(1, undiagnosed(3)))
    assert stream.ack().committed == {"nonfinite-3": 1}
    [first] = auditor.incidents()
    assert (first["origin_ranks"], first["diagnosing"]) == ([1], True)
    assert set(first["cause"].values()) == {None}

    diagnosed = origin(3, global_step=40003, evidence={"why": "sqrt(0)", "norm_history": [1.5]})
    stream.send(job.batch(1, diagnosed)).ack()
    for rank in (0, 2):
        [ack] = auditor.stream(job.batch(rank, received(3), goodbye=True)).finish()
        assert ack.goodbye
    [incident] = auditor.incidents()
    expected = {
        "id": first["id"],
        "run": "train",
        "kind": "nonfinite",
        "severity": "error",
        "step": 3,
        "global_step": 40003,
        "time": "1970-01-01T00:16:43Z",
        "origin_ranks": [1],
        "origin_hosts": ["node-1"],
        "verdict": "reproduced",
        "cause": {
            "phase": "backward",
            "op": "SqrtBackward0",
            "module": None,
            "tensor": None,
            "writer": None,
            "site": {"file": "train.py", "line": 15},
            "saved_site": None,
            "rows": None,
        },
        "model": "Net",
        "diagnosing": False,
        "received_ranks": [0, 2],
        "job": {"script": "train.py"},
    }
    assert {key: incident[key] for key in expected} == expected
    assert incident["evidence"]["norm_history"] == [1.5]
    assert auditor.queries.incident(first["id"][:4]) == incident
    with open_database(db) as direct:
        assert direct.incidents().incidents == [incident]
    with pytest.raises(NotFoundError):
        auditor.queries.incident("f" * 13)


def test_an_old_revision_is_acknowledged_and_changes_nothing(start, db):
    auditor, job = start(db), Job()
    auditor.deliver(job.batch(1, origin(3)))
    before = auditor.incidents()
    assert auditor.deliver(job.batch(1, undiagnosed(3))).committed == {"nonfinite-3": 2}
    assert auditor.incidents() == before
    assert auditor.metric("incidents_total") == 1


def test_runs_with_one_name_stay_apart_and_a_restart_is_an_attempt(start, db):
    auditor = start(db)
    auditor.deliver(Job(run_id="a").batch(0, origin(3)))
    auditor.deliver(Job(run_id="b").batch(0, origin(3)))
    restart = Job(2, "a", attempt_id="second", attempt_started=2.0)
    auditor.stream(restart.batch(0, origin(3))).ack()
    auditor.stream(restart.batch(1, progress(range(7))))
    wait_for(lambda: auditor.queries.runs(run_id="a")[0]["step"] == 7)
    b, a = auditor.queries.runs(name="train")
    assert (a["state"], a["attempts"], a["ranks"], a["errors"]) == ("running", 2, 2, 2)
    assert (b["attempts"], b["errors"]) == (1, 1)
    assert len({incident["id"] for incident in auditor.incidents()}) == 3
    assert auditor.metric("incidents_total", run="train") == 2
    assert auditor.metric("incidents_total", run="train#b") == 1


@pytest.mark.parametrize(
    ("end", "state"),
    [
        ({}, "finished"),
        ({"exit_status": 1}, "failed"),
        ({"exit_status": 86, "stopped": True}, "stopped"),
        ({"exit_status": 143, "interrupted": True}, "interrupted"),
    ],
)
def test_the_end_of_a_run_gives_its_state_and_shows_what_was_held(start, sqlite, end, state):
    auditor = start(sqlite)
    auditor.stream(Job(report_seconds=600).batch(0, received(3), progress(range(4)))).ack()
    assert auditor.incidents() == []
    auditor.end(**end)
    [run], [incident] = auditor.queries.runs(), auditor.incidents()
    assert (run["state"], run["ranks"], run["step"]) == (state, 1, 4)
    assert incident["origin_ranks"] == []


def test_a_run_whose_ranks_vanish_is_lost(start, sqlite):
    auditor = start(sqlite)
    stream = auditor.stream(Job(report_seconds=0.01).batch(0, origin(3)))
    stream.ack()
    stream.abandon()
    wait_for(lambda: auditor.metric("ranks", state="lost") == 1)

    def lost():
        auditor.skew += 0.05
        return auditor.queries.runs()[0]["state"] == "lost"

    wait_for(lost)


def test_a_stall_is_blamed_over_grpc_and_the_blame_survives_a_restart(start, db):
    auditor, job = start(db), Job(2, report_seconds=60)
    auditor.stream(job.batch(0, waiter(6), idle(6, 10, in_collective=True))).ack()
    auditor.stream(job.batch(1, idle(6, 10, stack=[site(40)])))
    [incident] = wait_for(auditor.incidents)
    assert (incident["origin_ranks"], incident["cause"]["site"]["line"]) == ([1], 40)
    auditor.close()
    auditor = start(db)
    auditor.deliver(job.batch(0, waiter(6, 20, failed=True, revision=2)))
    auditor.end(exit_status=1)
    [after] = auditor.incidents()
    assert (after["id"], after["cause"]) == (incident["id"], incident["cause"])
    assert after["evidence"]["collective_failed"]


def test_pages_and_filters(start, db):
    auditor = start(db)
    findings = [origin(10 * n, line=n, time=100.0 + n // 2) for n in range(1, 8)]
    auditor.deliver(Job().batch(0, *findings))
    auditor.deliver(Job(run_id="other", run_name="eval").batch(0, origin(1, time=50.0)))
    seen, token = [], None
    for size in (3, 3, 1):
        page = auditor.queries.incidents(name="train", limit=3, page=token)
        assert len(page.incidents) == size
        seen, token = seen + page.incidents, page.next_page
    assert token is None
    assert sorted(incident["step"] for incident in seen) == list(range(10, 80, 10))
    assert [i["time"] for i in seen] == sorted((i["time"] for i in seen), reverse=True)
    assert len(auditor.incidents(since=102.0)) == 4
    assert [i["run"] for i in auditor.incidents(run_id="other")] == ["eval"]
    assert auditor.incidents(kind="rank_stall") == []
    with pytest.raises(AuditorError, match="page token"):
        auditor.queries.incidents(page="nonsense")


def test_hosts_are_ranked_by_faults_that_did_not_reproduce(start, db):
    auditor = start(db)

    def flaky(round):
        return origin(round, verdict="not_reproduced")

    auditor.deliver(Job(run_id="a", device="cuda:0").batch(2, flaky(3), flaky(30)))
    auditor.deliver(Job(run_id="b", device="cuda:1").batch(2, flaky(3)))
    auditor.deliver(Job(run_id="b").batch(1, flaky(50)))
    auditor.deliver(Job(run_id="c").batch(0, origin(3)))
    worst, other = auditor.queries.hosts()
    assert (worst["host"], worst["faults"], worst["runs"]) == ("node-2", 3, 2)
    assert worst["devices"] == [
        {"device": "cuda:0", "faults": 2},
        {"device": "cuda:1", "faults": 1},
    ]
    assert (other["host"], other["faults"]) == ("node-1", 1)
    assert auditor.metric("host_faults", host="node-2") == 3


def test_hostile_names_stay_text(start, db):
    name = "x'); DROP TABLE runs; --\"\n\x1b[31m[bold]%s\\"
    auditor = start(db)
    job = Job(run_name=name + "\0", host=name)
    evidence = {"norm_history": [float("nan"), float("inf")], "why": "\0"}
    auditor.deliver(job.batch(0, origin(3, summary=name, evidence=evidence)))
    [incident] = auditor.incidents(name=name + "\0")
    assert (incident["summary"], incident["origin_hosts"]) == (name, [name])
    assert incident["evidence"]["norm_history"] == [None, None]
    json.dumps(incident, allow_nan=False)
    assert auditor.metric("incidents_total", run=incident["run"]) == 1


def test_a_spool_is_imported_without_a_server_and_twice_is_once(db):
    job = Job()
    batches = [job.batch(0, received(3)), job.batch(1, origin(3)), job.batch(7, origin(3))]
    for _ in range(2):
        assert import_batches(db, batches, RunEnd(run_id="run", exit_status=1)) == 1
        with open_database(db) as queries:
            [run], [incident] = queries.runs(), queries.incidents().incidents
        assert (run["state"], run["ranks"], incident["origin_ranks"]) == ("failed", 2, [1])


def test_an_import_beside_a_live_auditor_loses_neither_side(start, db):
    auditor, job = start(db), Job()
    stream = auditor.stream(job.batch(0, origin(3)))
    stream.ack()
    import_batches(db, [job.batch(1, origin(3))])
    stream.send(job.batch(0, origin(3, revision=3, count=9))).ack()
    [incident] = auditor.incidents()
    assert (incident["origin_ranks"], incident["count"]) == ([0, 1], 9)


def test_auditors_that_share_postgresql_answer_for_each_other(start, postgres):
    url = postgres.new_database()
    one, two, job = start(url), start(url), Job()
    stream = one.stream(job.batch(0, origin(3)))
    stream.ack()
    two.stream(Job(run_id="other").batch(0, origin(5))).ack()
    two.deliver(job.batch(2, origin(3)))
    stream.send(job.batch(0, origin(3, revision=3))).ack()
    assert one.incidents() == two.incidents()
    assert [incident["origin_ranks"] for incident in one.incidents()] == [[0], [0, 2]]
    assert [run["state"] for run in two.queries.runs()] == ["running", "running"]
