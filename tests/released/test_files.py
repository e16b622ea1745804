"""The databases, spools, capsules and exports of released versions open whole."""

import json
import subprocess
import zipfile
from pathlib import Path

import pytest

from auditor.harness import ThreadAuditor
from cli.harness import environment, in_process, python, query
from gradaudit.startup import patches
from released.comparing import losses, recorded

DATABASE = "audit/store/node-17.1.db"
EXPORTS = list(Path(__file__).parent.glob("*/exports/*"))


def answers(folder: Path, *source: str) -> dict[str, object]:
    return {name: query(folder, name, *source) for name in ("runs", "incidents", "hosts")}


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "source"), [("database", ("--db", DATABASE)), ("two-nodes", ("--dir", "two-nodes"))]
)
def test_queries_answer_as_they_did_and_change_no_file(release, name, source):
    before = contents(release)
    assert losses(recorded(release, name), answers(release, *source)) == []
    for incident in recorded(release, name)["incidents"]:
        assert losses(incident, query(release, "show", incident["id"], *source)) == []
    assert contents(release) == before


def test_every_incident_is_listed_shown_and_exported(release):
    def printed(*arguments: str) -> str:
        result = in_process(release, *arguments, "--dir", "audit")
        assert result.returncode == 0, result.stderr
        return result.stdout

    incidents = recorded(release, "database")["incidents"]
    assert len({incident["kind"] for incident in incidents}) >= 9
    runs, listed = printed("runs"), printed("incidents")
    assert ("node-17" in printed("hosts")) == bool(recorded(release, "database")["hosts"])
    for incident in incidents:
        assert incident["run"] in runs
        assert incident["id"] in listed
        assert incident["summary"] in printed("show", incident["id"])
        text = (release / printed("export", incident["id"]).strip()).read_text()
        assert losses(incident, json.loads(text.partition("as JSON:")[2])) == []
        if capsule := Path(incident["evidence"]["capsule"]).name:
            printed("export", incident["id"], "--tensors", "--output", "all.zip")
            with zipfile.ZipFile(release / "all.zip") as archive:
                assert archive.read(capsule) == (release / "audit/capsules" / capsule).read_bytes()


@pytest.mark.parametrize("export", sorted(EXPORTS), ids=lambda path: path.suffix)
def test_an_export_shows_its_incident(tmp_path, export):
    shown = query(tmp_path, "show", export)
    stored = recorded(export.parents[1], "database")["incidents"]
    (incident,) = (each for each in stored if each["id"] == shown["id"])
    assert losses(incident, shown) == []
    assert incident["summary"] in in_process(tmp_path, "show", export).stdout


def test_what_runs_now_says_of_weights_holds_for_an_older_store(release):
    runs = query(release, "runs", "--db", DATABASE)
    skipped = {run["name"]: run["skipped_steps"] for run in runs if run["skipped_steps"]}
    assert skipped == {"nonfinite": 2, "not_reproduced": 1}


def test_an_auditor_serves_the_database_and_takes_more(release):
    auditor = ThreadAuditor(str(release / DATABASE), retention_days=0)
    try:
        source = ("--auditor", auditor.addresses.listen)
        assert losses(recorded(release, "database"), answers(release, *source)) == []
        assert in_process(release, "deliver", "--dir", "undelivered", *source).returncode == 0
        both = (recorded(release, name)["incidents"] for name in ("database", "delivered"))
        then = {incident["id"] for incidents in both for incident in incidents}
        assert then <= {incident["id"] for incident in auditor.incidents()}
    finally:
        auditor.close()


def test_the_spool_is_delivered_as_it_was(release):
    assert in_process(release, "deliver", "--dir", "undelivered").returncode == 0
    assert list(release.glob("undelivered/spool/*/*")) == []
    then, now = recorded(release, "delivered"), answers(release, "--dir", "undelivered")
    assert "gradient_spike" in {incident["kind"] for incident in now["incidents"]}
    for found in (then, now):
        if "gradient_spike" not in {incident["kind"] for incident in then["incidents"]}:
            # That release dropped a spike that it could not compare with the peers' norms.
            found["runs"] = [run for run in found["runs"] if run["name"] != "gradient_spike"]
            found["incidents"] = [x for x in found["incidents"] if x["run"] != "gradient_spike"]
        found["runs"].sort(key=lambda run: run["id"])
        found["incidents"].sort(key=lambda incident: incident["id"])
    assert losses(then, now, apart_from=("started", "updated", "time", "last_time")) == []


def test_a_capsule_reproduces_its_fault_until_the_script_is_fixed(release):
    (incident,) = (
        each
        for each in recorded(release, "database")["incidents"]
        if each["verdict"] == "reproduced"
    )
    # One process for both, since most of a replay's time goes to importing torch.
    code = f"""
        from pathlib import Path
        from gradaudit_cli.main import exit_status

        command = ["replay", "{incident["id"]}", "--dir", "audit"]
        before, script = exit_status(command), Path("train.py")
        script.write_text(script.read_text().replace(".sqrt()", ".add(1e-6).sqrt()"))
        print(before, exit_status(command))
    """
    result = subprocess.run(
        python(code), cwd=release, env=environment(), capture_output=True, text=True
    )
    assert result.stdout.endswith("\n0 3\n"), result.stdout + result.stderr
    assert f"train.py:{incident['cause']['site']['line']}" in result.stdout


def test_a_fault_that_never_recurred_is_not_called_gone_and_all_can_be_freed(release):
    incidents = recorded(release, "database")["incidents"]
    (glitch,) = (each for each in incidents if each["run"] == "not_reproduced")
    try:
        result = in_process(release, "replay", glitch["id"], "--dir", "audit")
    finally:
        patches.uninstall()
    assert (result.returncode, "cannot judge" in result.stdout) == (4, True), result.stdout
    stored = query(release, "clean", "--dir", "audit")
    capsules = {run["name"]: run["capsules"] for run in stored}
    assert (capsules["nonfinite"], capsules["not_reproduced"]) == (2, 1)
    assert sum(capsules.values()) == len(list(release.glob("audit/capsules/*.capsule")))
    assert in_process(release, "clean", "--all", "--dir", "audit").returncode == 0
    assert query(release, "clean", "--dir", "audit") == []
