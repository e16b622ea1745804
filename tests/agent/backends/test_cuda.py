"""The same path on a GPU, with NCCL. They skip where there is none."""

import contextlib
import gc
import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from agent.findings import Around, batch, source_of, train
from cli.harness import GRADAUDIT, TWO_RANKS, environment

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def on_gpu(solo):
    group = dist.new_group(backend="nccl")

    def wrap(net, **options):
        return solo.wrap(net.cuda(), {"process_group": group, "device_ids": [0]}, **options)

    yield wrap
    solo.close()
    dist.destroy_process_group(group)


def test_a_bf16_job_names_a_planted_fault_and_keeps_the_random_state(solo, on_gpu):
    def middle(h, x):
        return ((nn.functional.dropout(h).abs() + 1) * x).sqrt()  # fault

    model = on_gpu(Around(middle))
    for step in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch(step).cuda()).float().square().mean()
        state = torch.cuda.get_rng_state()
        loss.backward()
    finding = solo.only_finding()
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert (finding.step, finding.cause.op) == (2, "SqrtBackward0")
    assert "# fault" in source_of(finding.cause.site)


def test_a_healthy_step_waits_for_nothing(on_gpu):
    model, x = on_gpu(Around()), batch(0).cuda()
    optimizer = train(model, batches=lambda step: x)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(model, steps=5, batches=lambda step: x, optimizer=optimizer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(each.message) for each in caught) == 0


SCRIPT = Path(__file__).parents[1] / "jobs" / "on_a_gpu.py"
SCENES = """
flex_attention compiled_with_graphs assert_in_the_loss assert_in_sampling whole_step_in_a_graph
little_memory_to_spare lstm_with_dropout sync_batch_norm
""".split()


def launch(folder, scene, *arguments, audited=True):
    command = [sys.executable]
    if scene == "sync_batch_norm":
        command += ["-m", "torch.distributed.run", *TWO_RANKS]
    wrapper = [GRADAUDIT, "exec", "--report", "report.json", "--"] if audited else []
    command = [*wrapper, *command, SCRIPT, scene, *arguments]
    result = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert "internal error" not in result.stderr, result.stderr
    return result


@pytest.mark.parametrize("scene", SCENES)
def test_a_fault_is_named(tmp_path, scene):
    result = launch(tmp_path, scene)
    assert (result.returncode != 0) == scene.startswith("assert"), result.stderr
    incident, *_ = json.loads((tmp_path / "report.json").read_text())
    step = 7 if scene == "little_memory_to_spare" else 5
    assert (incident["step"], incident["origin_ranks"]) == (step, [scene == "sync_batch_norm"])
    if scene != "whole_step_in_a_graph":
        assert "# fault" in SCRIPT.read_text().splitlines()[incident["cause"]["site"]["line"] - 1]


@pytest.mark.parametrize("scene", SCENES)
def test_a_healthy_run_has_the_same_bits(tmp_path, scene):
    plain, audited = (launch(tmp_path, scene, "healthy", audited=each) for each in (False, True))
    assert (audited.returncode, audited.stdout) == (0, plain.stdout), audited.stderr


def test_a_script_that_finds_its_batch_size_gets_its_memory_back(alone):
    before, model = torch.cuda.memory_allocated(), alone.wrap(Around().cuda(), deep_every=1000)
    optimizer = torch.optim.Adam(model.parameters())
    for rows in (1 << 40, 1 << 20):
        with contextlib.suppress(torch.OutOfMemoryError):
            model(torch.ones(1, 4, device="cuda").expand(rows, 4)).sum().backward()
            optimizer.step()
    del model, optimizer
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    assert (torch.cuda.memory_allocated() - before < 1 << 20, alone.findings()) == (True, [])
