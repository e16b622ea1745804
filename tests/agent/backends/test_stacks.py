"""One stack of each back end, on real ranks. `tests/slow/test_stacks.py` has their variants."""

from agent.stack_checks import check_stacks

STACKS = ("by_hand", "fsdp1", "interleaved", "tensor_parallel")


def test_each_back_end_names_the_origin_and_acts_on_all_ranks(torchrun, tmp_path):
    check_stacks(torchrun, tmp_path, STACKS, ranks=2, plantings=1)
