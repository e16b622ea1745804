"""The sbatch script, on a real Slurm of one node inside a network namespace."""

import re
from pathlib import Path

import pytest

from cli.harness import query, wait_until
from deploy.rig import DEPLOY
from deploy.slurm import cluster


@pytest.fixture
def slurm(tmp_path):
    with cluster(tmp_path) as run:
        yield run


@pytest.mark.slow
def test_a_crash_is_requeued_as_a_new_attempt_and_a_stop_is_not(tmp_path, slurm):
    script = Path(__file__).with_name("faulty_job.py")
    submission = ("sbatch", "--parsable", DEPLOY / "slurm/train.sbatch", script)
    job = slurm(*submission, NPROC_PER_NODE="2", CRASH_FIRST="1").strip()

    def ended():
        facts = dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", job)))
        return facts if facts["JobState"] in ("FAILED", "COMPLETED") else None

    facts = wait_until(ended, "the job to end")
    assert (facts["ExitCode"], facts["Restarts"]) == ("86:0", "1")
    (run,) = query(tmp_path, "runs")
    assert (run["name"], run["state"], run["attempts"]) == (f"train-{job}", "stopped", 2)
    assert run["agent_errors"] == 0
    (incident,) = query(tmp_path, "incidents")
    assert (incident["origin_ranks"], incident["step"]) == ([1], 3)
