"""An all-clear needs every rank's word, and an incident is reported whatever the disks do."""

import json
import signal
import sys

import pytest

from cli.harness import GRADAUDIT, background, gradaudit, in_process, python, query
from cli.mishaps import (
    CLOSED_PIPE,
    JOB,
    SIZE_LIMIT,
    damage_store,
    embedded_auditor,
    paste,
    play,
    suggested_commands,
)
from cli.stand_in import SUMMARY, batch, identity
from gradaudit_auditor.offline import import_batches

EXEC = ("exec", "--report", "report.json")


def reported(folder) -> list[dict]:
    return json.loads((folder / "report.json").read_text())


def reasons(document) -> list[str]:
    return [entry["reason"] for entry in document["unknown"]]


def test_a_healthy_job_is_clear_even_from_a_deep_temporary_folder(tmp_path):
    (deep := tmp_path / ("x" * 120)).mkdir()
    said = gradaudit(tmp_path, *EXEC, "--", *JOB, TMPDIR=str(deep)).stderr
    assert said.endswith("2 ranks audited: no errors or warnings\n")
    assert reported(tmp_path) == []
    assert [(run["complete"], run["unknown"]) for run in query(tmp_path, "runs")] == [(True, [])]
    assert list(tmp_path.glob(".gradaudit/spool/*")) == []


def test_a_dead_rank_an_agent_error_and_a_declined_detector_are_each_declared(tmp_path):
    code = """
        import os
        from cli.reporting_job import attach
        from gradaudit.guard import guard
        from gradaudit.notices import decline

        if os.fork() == 0:
            attach(1).wait_until_spooled()
            os._exit(0)
        os.wait()
        reporter = attach(0)
        guard(int, "not a number")
        decline("spikes are not looked for")
        reporter.close()
    """
    said = gradaudit(tmp_path, *EXEC, "--", *python(code)).stderr
    assert "2 ranks audited: outcome unknown" in said
    assert "unknown: rank 1 did not confirm that all findings arrived" in said
    (entry,), (run,) = reported(tmp_path), query(tmp_path, "runs")
    assert (entry["kind"], entry["severity"], run["complete"]) == (
        "outcome_unknown",
        "warning",
        False,
    )
    assert reasons(entry) == reasons(run) == ["unconfirmed", "agent_errors", "not_audited"]
    assert "spikes are not looked for" in in_process(tmp_path, "runs").stderr


def test_a_fault_is_reported_with_no_folder_and_a_paused_auditor(tmp_path):
    (tmp_path / "file").touch()
    command = [GRADAUDIT, *EXEC, "--dir", "file/below", "--", *JOB, "--gate", "--faulty", 1]
    with background(tmp_path, command) as wrapper:
        embedded_auditor(wrapper).suspend()
        assert wrapper.finish() == 0
        assert SUMMARY in wrapper.stderr
        assert "1 finding not kept" in wrapper.stderr
        assert suggested_commands(wrapper.stderr) == []
    assert [each["origin_ranks"] for each in reported(tmp_path)] == [[1]]


def test_under_a_size_limit_the_fault_is_reported_and_queries_point_to_the_spool(tmp_path):
    with background(tmp_path, [*SIZE_LIMIT, GRADAUDIT, *EXEC, "--", *JOB, "--faulty", 1]) as job:
        assert job.finish() == 0
        assert SUMMARY in job.stderr
    assert [each["origin_ranks"] for each in reported(tmp_path)] == [[1]]
    before = in_process(tmp_path, "incidents")
    assert (before.returncode, "No incidents" in before.stdout) == (0, False)
    (command,) = suggested_commands(before.stderr)
    paste(command, tmp_path)
    assert len(query(tmp_path, "incidents")) == 1
    assert [(run["state"], run["complete"]) for run in query(tmp_path, "runs")] == [
        ("finished", True)
    ]


@pytest.mark.parametrize("how", ["half", "empty", "junk"])
def test_a_damaged_file_is_named_and_hides_no_other(tmp_path, how):
    damaged = damage_store(tmp_path / ".gradaudit", how)
    alone = in_process(tmp_path, "incidents", "--json")
    assert (alone.returncode, alone.stdout) == (1, "")
    import_batches(damaged.with_name("other.1.db"), [batch(identity())])
    beside = in_process(tmp_path, "incidents", "--json")
    assert len(json.loads(beside.stdout)) == 1
    assert damaged.name in alone.stderr
    paste(*suggested_commands(beside.stderr), tmp_path)
    assert in_process(tmp_path, "incidents").stderr == ""


def test_a_later_run_passes_a_damaged_file_over(tmp_path):
    damaged = damage_store(tmp_path / ".gradaudit", "half")
    before = damaged.read_bytes()
    assert damaged.name in gradaudit(tmp_path, *EXEC, "--", *JOB, "--faulty", 0).stderr
    assert [each["id"] for each in query(tmp_path, "incidents")] == [reported(tmp_path)[0]["id"]]
    assert damaged.read_bytes() == before


def test_a_page_goes_out_although_nobody_reads_the_wrappers_output(tmp_path):
    page = ("--on-incident", "echo x; cat > page.json")
    with background(
        tmp_path, [*CLOSED_PIPE, GRADAUDIT, *EXEC, *page, "--", *JOB, "--faulty", 1]
    ) as wrapper:
        assert wrapper.finish() == 0
    assert json.loads((tmp_path / "page.json").read_text())["summary"] == SUMMARY


def test_a_page_that_hangs_is_announced_and_ends_at_a_signal(tmp_path):
    command = [GRADAUDIT, *EXEC, "--on-incident", "sleep 600", "--", *JOB, "--faulty", 1]
    with background(tmp_path, command) as wrapper:
        wrapper.wait_for("waiting up to 30 s for --on-incident")
        wrapper.process.send_signal(signal.SIGINT)
        assert wrapper.finish() == 0
        assert "may not have paged" in wrapper.stderr
        assert "after 30 s" not in wrapper.stderr


def test_two_scripts_in_one_slurm_job_are_two_runs_and_a_requeue_is_not(tmp_path):
    def run_id(script: str) -> str:
        job = python("import os; print(os.environ['GRADAUDIT_RUN_ID'])")
        flags = ("--auditor", "127.0.0.1:1")  # No rank attaches, so nothing is sent.
        return gradaudit(tmp_path, "exec", *flags, "--", *job, script, SLURM_JOB_ID="41").stdout

    assert run_id("train.py") == run_id("train.py") != run_id("finetune.py")


def test_the_job_gets_none_of_the_wrappers_grpc_settings(tmp_path, monkeypatch):
    names = ("GRPC_VERBOSITY", "GRPC_ENABLE_FORK_SUPPORT")
    for name in names:
        monkeypatch.delenv(name, raising=False)
    result = gradaudit(tmp_path, "exec", "--auditor", "127.0.0.1:1", "printenv", *names)
    assert (result.returncode, result.stdout) == (1, "")


def test_a_killed_wrapper_leaves_no_earlier_all_clear(tmp_path):
    (tmp_path / "report.json").write_text("[]")
    killer = [sys.executable, "-c", "import os; os.kill(os.getppid(), 9)"]
    assert gradaudit(tmp_path, *EXEC, "--", *killer).returncode == -signal.SIGKILL
    assert [reasons(each) for each in reported(tmp_path)] == [["unfinished"]]


def test_the_deliver_command_works_when_pasted_from_a_folder_with_a_space(tmp_path):
    play(tmp_path, ("absent", "rank_dies"), seed=1)


def test_a_damaged_store_and_a_killed_auditor_together(tmp_path):
    play(tmp_path, ("damaged", "killed"), seed=1)


def test_a_wrapper_that_is_paused_and_then_killed_stalls_no_rank_and_loses_no_finding(tmp_path):
    play(tmp_path, ("wrapper_paused", "wrapper_killed"), seed=1)
