"""Whatever happens to the auditor, the job runs to its end and its finding is kept."""

import json
import signal
from pathlib import Path

import pytest

from cli.harness import GRADAUDIT, TWO_RANKS, auditor, background, query, wait_until

SCRIPT = Path(__file__).parents[1] / "jobs" / "steady.py"


@pytest.mark.parametrize(
    "fate",
    [pytest.param(signal.SIGKILL, marks=pytest.mark.slow), signal.SIGSTOP],
    ids=["killed", "frozen"],
)
def test_the_job_ends_and_reports(tmp_path, fate):
    with auditor(tmp_path) as (address, server):
        command = [GRADAUDIT, "run", "--auditor", address, "--report", "report.json"]
        with background(tmp_path, [*command, *TWO_RANKS, SCRIPT]) as job:

            def reported():
                return [run for run in query(tmp_path, "runs", "--auditor", address) if run["step"]]

            wait_until(reported, "progress")
            server.process.send_signal(fate)
            (tmp_path / "finish").touch()
            assert job.finish() == 0
            assert "internal error" not in job.stderr
    (incident,) = json.loads((tmp_path / "report.json").read_text())
    assert (incident["origin_ranks"], incident["cause"]["op"]) == ([1], "div")
