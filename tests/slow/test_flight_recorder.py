"""The agent reads PyTorch's record of collectives from a thread of its own."""

import subprocess
import sys

from cli.harness import PATIENCE_SECONDS, environment

SCRIPT = """
import sys
import torch
import torch.distributed as dist
from gradaudit.torch_internals.collectives import recorded_collectives

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
(entry,) = recorded_collectives()
print(entry["frames"][-1]["line"], "torch._dynamo" in sys.modules)
"""


def test_it_gives_lines_without_importing_the_compiler():
    options = {"env": environment(), "timeout": PATIENCE_SECONDS, "text": True}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], **options) == "8 False\n"
