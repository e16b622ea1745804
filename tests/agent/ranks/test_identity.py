"""Ranks agree on their attempt through a store that outlives a restart."""

import pytest
import torch
import torch.distributed as dist

from gradaudit.options import Options
from gradaudit.ranks import identity


@pytest.fixture
def start(monkeypatch):
    """Start these ranks of a world of 3 in this order, and return what each takes its run for."""
    store = dist.HashStore()
    monkeypatch.setattr(identity, "default_store", lambda: store)
    monkeypatch.setattr(identity, "has_process_group", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)
    monkeypatch.setattr(dist, "get_backend", lambda: "gloo")

    def as_rank(rank):
        monkeypatch.setattr(dist, "get_rank", lambda: rank)
        monkeypatch.setattr(identity, "rank_and_world_size", lambda: (rank, 3))

    def attempt(*ranks):
        processes = {rank: identity.RunIdentity(Options()) for rank in ranks}
        for rank, process in processes.items():
            as_rank(rank)
            process.offer()
        described = set()
        for rank, process in processes.items():
            as_rank(rank)
            own = process.describe_rank(Options(), torch.device("cpu"))
            described.add((own.run_id, own.attempt_id))
        return described

    return attempt


def test_each_restart_is_a_new_attempt_of_the_same_run_whichever_rank_comes_first(start):
    attempts = [start(0, 1, 2), start(2, 1, 0), start(0, 1), start(2, 0, 1), start(1, 2, 0)]
    assert [len(each) for each in attempts] == [1] * 5
    runs, ids = zip(*set().union(*attempts), strict=True)
    assert (len(set(runs)), len(set(ids))) == (1, 5)
