"""What `doctor` runs its job on, for machines of each kind."""

import pytest
import torch.distributed as dist

from gradaudit_cli.doctor.faulty_job import placement


@pytest.mark.parametrize(
    ("accelerator", "count", "has_nccl", "wanted"),
    [
        (None, 0, False, [("cpu", "gloo")] * 2),
        ("cuda", 1, True, [("cuda:0", "nccl")] * 2),
        ("cuda", 1, False, [("cuda:0", "gloo")] * 2),
        ("cuda", 8, True, [("cuda:0", "nccl"), ("cuda:1", "nccl")]),
    ],
)
def test_doctor_uses_nccl_wherever_there_is_one(monkeypatch, accelerator, count, has_nccl, wanted):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    placed = [placement(accelerator, count, rank) for rank in range(2)]
    assert [each[:2] for each in placed] == wanted
    hosts = {variables.get("NCCL_HOSTID") for *_, variables in placed}
    assert len(hosts) == (2 if (count, has_nccl) == (1, True) else 1)
