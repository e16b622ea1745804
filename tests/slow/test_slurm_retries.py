"""Which jobs the sbatch script requeues, on a real Slurm. A shell script stands in for training."""

import os
import re

import pytest

from cli.harness import wait_until
from deploy.rig import DEPLOY
from deploy.slurm import cluster

SBATCH = DEPLOY / "slurm/train.sbatch"


@pytest.fixture
def slurm(tmp_path):
    with cluster(tmp_path) as run:
        yield run


def training(tmp_path, script: str) -> dict[str, str]:
    """The environment in which `gradaudit` is this script."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/gradaudit").write_text(f"#!/bin/bash\n{script}\n")
    (tmp_path / "bin/gradaudit").chmod(0o755)
    return {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}


def starts(tmp_path) -> list[str]:
    return (tmp_path / "starts").read_text().split() if (tmp_path / "starts").exists() else []


def wait_for_all(slurm) -> None:
    def empty() -> bool:
        # A requeued job would otherwise wait out a delay.
        for job in slurm("squeue", "--noheader", "--states=PENDING", "--format=%i").split():
            if re.fullmatch(r"[\d_]+", job):
                slurm("sh", "-c", f"scontrol update job {job} StartTime=now || true")
        return not slurm("squeue", "--noheader")

    wait_until(empty, "the queue to empty")


def test_a_failure_of_an_arrays_last_task_requeues_only_that_task(tmp_path, slurm):
    script = """
        echo "$SLURM_ARRAY_TASK_ID" >> starts
        ((SLURM_JOB_ID != SLURM_ARRAY_JOB_ID || ${SLURM_RESTART_COUNT:-0} > 0))
    """
    slurm("sbatch", "--array=0-1", SBATCH, **training(tmp_path, script))
    wait_for_all(slurm)
    assert sorted(starts(tmp_path)) == ["0", "1", "1"]


def test_srun_does_not_say_how_many_ranks_a_node_has(slurm):
    names = slurm("srun", "--ntasks=2", "bash", "-c", "compgen -e").split()
    assert "SLURM_PROCID" in names
    assert "LOCAL_WORLD_SIZE" not in names


def test_preemptions_use_up_no_retries(tmp_path, slurm):
    script = """
        echo start >> starts
        ((${SLURM_RESTART_COUNT:-0} < 3)) && scontrol requeue "$SLURM_JOB_ID" && exec sleep 600
        exit 1
    """
    slurm("sbatch", SBATCH, **training(tmp_path, script))
    wait_for_all(slurm)
    assert len(starts(tmp_path)) == 3 + 1 + 3
