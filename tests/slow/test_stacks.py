"""Every variant of every back end. `PLANTINGS` sets how many faults each one gets."""

import os

import pytest

from agent.conftest import torchrun  # noqa: F401
from agent.stack_checks import check_stacks

PLANTINGS = int(os.environ.get("PLANTINGS", 10))
RANKS_AND_STACKS = {
    "no wrapper": (3, "by_hand by_hand_in_hooks by_hand_in_the_optimizer"),
    "variants of DDP": (3, "replicated python_reducer compiled_python_reducer lightning_manual"),
    "fsdp1": (2, "fsdp1 fsdp1_original_parameters_in_bf16 fsdp1_with_a_scaler fsdp1_unsharded"),
    "pipelines": (2, "gpipe one_forward_one_backward interleaved zero_bubble"),
    "tensor parallelism": (2, "tensor_parallel sequence_parallel"),
    "replicas of parts": (4, "ddp_over_parts by_hand_over_parts"),
    "inside a pipeline": (4, "ddp_in_stages fsdp2_in_stages parts_in_stages by_hand_over_stages"),
    "eight ranks": (8, "fsdp2_and_parts_in_stages hybrid_in_stages"),
    "four ranks": (4, "fsdp2 fsdp2_with_tensor_parallelism fsdp1_hybrid interleaved"),
}
pytestmark = pytest.mark.timeout(0)  # The job's own limit grows with the count.


@pytest.fixture
def launch(request):
    return request.getfixturevalue("torchrun")


def check(launch, folder, ranks, stacks, **env):
    patience = 4 + PLANTINGS / 10
    check_stacks(
        launch, folder, stacks.split(), ranks=ranks, plantings=PLANTINGS, patience=patience, **env
    )


@pytest.mark.parametrize("row", RANKS_AND_STACKS)
def test_torchs_own_stacks(launch, tmp_path, row):
    check(launch, tmp_path, *RANKS_AND_STACKS[row])
