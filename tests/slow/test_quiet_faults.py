"""Shared batches, drift in one value, and hangs, on real ranks with a real auditor."""

import json
import os
from pathlib import Path

import pytest

from cli.harness import GRADAUDIT, background, gradaudit, query, wait_until

SCRIPT = Path(__file__).parents[1] / "agent" / "jobs" / "quiet.py"
THREE_RANKS = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 3, SCRIPT)


def line_with(comment):
    lines = SCRIPT.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(comment))


def incidents_of(folder, *arguments, fails=False, **env):
    result = gradaudit(folder, "run", "--report", "report.json", *THREE_RANKS, *arguments, **env)
    assert (result.returncode != 0) == fails, result.stderr
    assert "internal error" not in result.stderr, result.stderr
    return json.loads((folder / "report.json").read_text())


def blame(incident):
    site = incident["cause"]["site"]
    return incident["kind"], incident["step"], incident["origin_ranks"], site and site["line"]


def test_dropout_does_not_hide_shared_batches(tmp_path):
    (incident,) = incidents_of(tmp_path, "local_rank_for_global")
    assert blame(incident) == ("duplicate_data", 0, [0, 2], None)
    assert "global rank" in incident["evidence"]["fix"]


def test_one_value_in_ten_million_is_compared_within_1000_steps(tmp_path):
    (incident,) = incidents_of(tmp_path, "one_value_drifts")
    assert blame(incident) == ("replica_drift", None, [2], None)
    assert incident["cause"]["tensor"] == "rows.weight"


def test_a_rank_that_is_late_for_any_collective(tmp_path):
    for step in (1, 2, 3):
        os.mkfifo(tmp_path / f"release-{step}")
    command = [GRADAUDIT, "run", "--stall-seconds", 2, *THREE_RANKS, "late_three_times"]
    with background(tmp_path, command) as job:
        job.wait_for("ranks attached")
        for step in (1, 2, 3):

            def blamed(step=step):
                incidents = query(tmp_path, "incidents")
                return [
                    each for each in incidents if each["step"] == step and each["cause"]["site"]
                ]

            (stall,) = wait_until(blamed, "the stall")
            assert blame(stall) == ("rank_stall", step, [1], line_with("# absent"))
            (tmp_path / f"release-{step}").write_text("")
        assert job.finish() == 0
    assert all(each["resolved"] for each in query(tmp_path, "incidents"))


@pytest.mark.parametrize("scenario", ["late_at_start_up", "late_for_the_first_call"])
def test_a_rank_that_is_late_before_any_model_exists(tmp_path, scenario):
    os.mkfifo(tmp_path / "release")
    command = [GRADAUDIT, "run", "--stall-seconds", 2, *THREE_RANKS, scenario]
    with background(tmp_path, command) as job:
        job.wait_for("rank_stall")
        (tmp_path / "release").write_text("")
        assert job.finish() == 0
    (stall,) = query(tmp_path, "incidents")
    assert blame(stall) == ("rank_stall", 0, [1], line_with("# absent"))
    assert stall["resolved"]
    assert [(run["ranks"], run["step"]) for run in query(tmp_path, "runs")] == [(3, 6)]


def test_a_stall_is_named_before_a_timeout_that_is_shorter_than_the_limit(tmp_path):
    os.mkfifo(tmp_path / "release")
    (incident,) = incidents_of(tmp_path, "gives_up", fails=True, TIMEOUT="15")
    assert blame(incident) == ("rank_stall", 3, [1], line_with("# absent"))


@pytest.mark.parametrize("how", ["groups", "transfers"])
def test_ranks_that_wait_for_each_other(tmp_path, how):
    (incident,) = incidents_of(tmp_path, "hangs", how, fails=True, TIMEOUT="15")
    origins, line = ([1], line_with("# other group")) if how == "groups" else ([], None)
    assert blame(incident) == ("collective_mismatch", 3, origins, line)


def test_a_mismatch_that_aborts_a_rank(tmp_path):
    (incident,) = incidents_of(tmp_path, "sizes_differ", fails=True)
    assert blame(incident) == ("collective_mismatch", 3, [1], line_with("# sizes"))
    assert "3,000 float32 values" in gradaudit(tmp_path, "show", "latest").stdout


@pytest.mark.parametrize(("how", "words"), [("signal", "SIGKILL"), ("exception", "KeyError")])
def test_a_rank_that_dies(tmp_path, how, words):
    (incident,) = incidents_of(tmp_path, "dies", how, fails=True)
    assert (incident["kind"], incident["origin_ranks"]) == ("rank_stall", [1])
    assert words in incident["summary"]
    assert "secret" not in incident["summary"]
    assert blame(incident)[3] == (line_with("# raises") if how == "exception" else None)


def test_an_exception_on_all_ranks_blames_none(tmp_path):
    assert incidents_of(tmp_path, "dies", "all", fails=True) == []
