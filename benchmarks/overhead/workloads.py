"""What is timed: a model, its precision, a rank's batch, and how it is spread over ranks."""

from typing import NamedTuple


class Workload(NamedTuple):
    model: str
    precision: str
    batch: str
    stack: str = "ddp"

    @classmethod
    def named(cls, name):
        return cls(*name.split("/"))


# Steps so short that the fixed cost shows.
SHORT = (
    "tiny/fp32/32/alone",
    "tiny/fp32/32",
    "narrow-short/fp32/32/alone",
    "narrow-short/fp32/32",
    "thin-llama/fp32/4",
    "thin-convnet/fp32/8",
    "simulator/fp32/32/alone",
    "narrow-collectives/fp32/32",
)
# Most CPUs emulate bf16, and slowly.
REALISTIC = (
    "transformer/fp32/8",
    "transformer/fp32/16",
    "transformer/bf16/1",
    "transformer-collectives/fp32/8",
    "convnet/fp32/8",
    "convnet/fp32/64",
    "convnet/bf16/8",
)
STACKS = tuple(f"transformer/fp32/8/{stack}" for stack in ("fsdp2", "tensor", "deepspeed"))
MANY_TENSORS = ("narrow/fp32/32", "10000-tensors/fp32/32")
ON_CPU = (*SHORT, *REALISTIC, *STACKS, *MANY_TENSORS)
QUICK = ("tiny/fp32/32/alone", "narrow-short/fp32/32", "transformer/fp32/8", "convnet/fp32/64")
