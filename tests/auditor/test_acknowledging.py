"""An operator's acknowledgement: where it is kept, who may give it, and the alert that it ends."""

import shutil

import pytest

from auditor.harness import wait_for
from auditor.reports import Job, finding, origin
from cli.harness import ROOT, in_process, query
from gradaudit_protos.connect import Credentials

NOTE = "drained <node-1>'; --"
PAGES = "https://pages.invalid/"


def test_it_ends_the_alert_outlives_the_auditor_and_can_be_undone(start, db, tmp_path):
    auditor = start(db, ui_url=PAGES)
    auditor.deliver(Job(1).batch(0, origin(3)))
    (first,) = auditor.incidents()
    assert auditor.metric("incident_page", url=f"{PAGES}incidents/{first['id']}") == 1

    def acknowledge(*flags):
        source = ("--auditor", auditor.addresses.listen)
        result = in_process(tmp_path, "acknowledge", first["id"][:6], *flags, *source)
        assert result.returncode == 0, result.stderr

    acknowledge("--note", NOTE)
    assert auditor.metric("incident_page") is None
    auditor.close()
    auditor = start(db, ui_url=PAGES)
    assert auditor.metric("acknowledged", topic="error", kind="nonfinite") == 1
    assert auditor.queries.incident(first["id"])["acknowledged"]["note"] == NOTE
    assert auditor.queries.runs()[0]["acknowledged"] == 1
    assert NOTE in in_process(tmp_path, "show", first["id"], "--db", db).stdout

    acknowledge("--undo")
    assert auditor.metric("acknowledged") is None
    acknowledge()
    auditor.deliver(Job(1).batch(0, origin(30, line=99)))
    assert auditor.metric("acknowledged") is None
    assert auditor.metric("incident_page", url=f"{PAGES}incidents/{auditor.incidents()[0]['id']}")


def test_an_auditor_notices_one_in_its_database_until_the_fault_gets_worse(start, sqlite, tmp_path):
    auditor = start(sqlite)
    auditor.deliver(Job(1).batch(0, finding("stale_gradient", 3, severity="warning")))
    assert in_process(tmp_path, "acknowledge", "latest", "--db", sqlite).returncode == 0
    auditor.skew = 31
    wait_for(lambda: auditor.metric("acknowledged", topic="warning"))
    auditor.deliver(Job(1).batch(0, finding("stale_gradient", 3, revision=2)))
    assert [each["acknowledged"] for each in auditor.incidents()] == [None]
    assert auditor.metric("acknowledged") is None


def test_it_takes_the_reporting_token_and_with_that_alone_the_whole_id(start, sqlite, tmp_path):
    auditor = start(sqlite, Credentials(token="report"), report_token="report", read_token="read")
    auditor.deliver(Job(1).batch(0, origin(3)))
    id = query(tmp_path, "show", "latest", "--db", sqlite)["id"]

    def refusal(id, *flags, **env):
        source = ("--auditor", auditor.addresses.listen)
        return in_process(tmp_path, "acknowledge", id, *flags, *source, **env).stderr

    assert "set GRADAUDIT_TOKEN" in refusal(id, GRADAUDIT_READ_TOKEN="read")
    assert "set GRADAUDIT_READ_TOKEN" in refusal(id[:6], GRADAUDIT_TOKEN="report")
    assert "2,000 characters" in refusal(id, "-m", "x" * 2001, GRADAUDIT_TOKEN="report")
    assert auditor.metric("acknowledged") is None
    assert refusal(id, GRADAUDIT_TOKEN="report") == ""
    assert auditor.metric("acknowledged") == 1


@pytest.mark.parametrize("name", ["audit", "two-nodes"])
def test_a_released_store_takes_one_and_keeps_the_rest(tmp_path, name):
    shutil.copytree(ROOT / "tests/released/50f09f3" / name, tmp_path / ".gradaudit")
    before, id = query(tmp_path, "incidents"), query(tmp_path, "show", "latest")["id"]
    assert in_process(tmp_path, "acknowledge", id, "-m", NOTE).returncode == 0
    after = query(tmp_path, "incidents")
    assert [each["id"] for each in after if each["acknowledged"]] == [id]
    assert [each | {"acknowledged": None} for each in after] == before
    assert "ACKNOWLEDGED" in in_process(tmp_path, "incidents").stdout
