"""The same path on a GPU, with NCCL. They skip where there is none."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from agent.findings import Around, batch, source_of, train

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
        assert torch.equal(torch.cuda.get_rng_state(), state)
    finding = solo.only_finding()
    assert (finding.step, finding.cause.op) == (2, "SqrtBackward0")
    assert "# fault" in source_of(finding.cause.site)


def test_a_healthy_step_waits_for_the_device_once(on_gpu):
    model, x = on_gpu(Around()), batch(0).cuda()
    optimizer = train(model, batches=lambda step: x)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(model, steps=5, batches=lambda step: x, optimizer=optimizer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(each.message) for each in caught) == 5


def test_sync_batch_norm_is_replayed_on_this_rank_alone(solo, on_gpu):
    class Normed(nn.SyncBatchNorm):
        pass

    net = Around(lambda h, x: ((net.norm(h).abs() + 1) * x).sqrt())
    net.norm = Normed(4)
    train(on_gpu(net), batches=lambda step: batch(step).cuda())
    assert solo.only_finding().cause.op == "SqrtBackward0"
