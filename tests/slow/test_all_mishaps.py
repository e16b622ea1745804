"""Every pair of mishaps, with and without a fault. MISHAP_SEED picks other details."""

import os

import pytest

from cli.mishaps import PAIRS, play

SEED = int(os.environ.get("MISHAP_SEED", "0"))


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_a_fault_is_reported_or_the_outcome_is_unknown(tmp_path, pair):
    play(tmp_path, pair, SEED)


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_a_healthy_job_is_clear_only_if_every_rank_confirms(tmp_path, pair):
    play(tmp_path, pair, SEED, faulty=False)
