"""torchtitan's own trainer and debug model. Usage: torchtitan_on_cpus.py TORCHTITAN'S OPTIONS...

It looks for an accelerator, so it is given the CPU as one. In its third step, the last rank takes
the logarithm of a negative number in its last feed-forward layer, unless HEALTHY is set.
"""

import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

HEALTHY = bool(os.environ.get("HEALTHY"))
FOR_ITS_METRICS = {
    "empty_cache": lambda: None,
    "reset_peak_memory_stats": lambda: None,
    "get_device_name": str,
    "get_device_properties": lambda _: SimpleNamespace(total_memory=1 << 30),
    "memory_stats": lambda _: {},
    "current_device": lambda: 0,
}


def write_assets(folder):
    """Its package has neither the tokenizer nor the text of its own tests."""
    words, chance = [f"w{number}" for number in range(500)], random.Random(0)
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (folder / "text").mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    rows = (json.dumps({"text": " ".join(chance.choices(words, k=50))}) for _ in range(200))
    (folder / "text/train.json").write_text("\n".join(rows))
    return [f"--model.hf_assets_path={folder}", f"--training.dataset_path={folder}/text"]


# It reads its options as it is imported.
assets = Path(f"assets-{os.environ['RANK']}").absolute()
sys.argv += write_assets(assets)
sys.argv += "--model.name=llama3 --model.flavor=debugmodel --debug.seed=0".split()
sys.argv += "--training.seq_len=16 --training.local_batch_size=4".split()
sys.argv += [f"--training.steps={25 if HEALTHY else 4}"]
sys.argv += ["--training.mixed_precision_param=float32"]
# They need Triton, and the debug model has no experts.
sys.modules["torchtitan.models.moe.kernels"] = SimpleNamespace(generate_permute_indices=None)
with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
    from torchtitan import train
vars(torch.cpu).update(FOR_ITS_METRICS)


class Trainer(train.Trainer):
    def train(self):
        layer = list(self.model_parts[-1].layers.values())[-1]
        layer.feed_forward.w1.register_forward_hook(self.plant)
        for each in (module for part in self.model_parts for module in part.modules()):
            if isinstance(each, FSDPModule):  # Gloo cannot scale as it sums.
                each.set_force_sum_reduction_for_comms(True)
        super().train()
        shards = (each.detach() for part in self.model_parts for each in part.parameters())
        sums = [getattr(each, "to_local", each.clone)().double().sum().item() for each in shards]
        Path(f"weights-{dist.get_rank()}.json").write_text(json.dumps(sums))

    def plant(self, _module, _args, h):
        due = (self.step, dist.get_rank()) == (3, dist.get_world_size() - 1) and not HEALTHY
        shift = -200 if due else 200
        return h + torch.log(h + shift) * 0  # fault


train.main(Trainer)
