"""Real architectures with random weights, each trained as its users commonly do."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import nn


class Workload(NamedTuple):
    # Given whether to shrink it, returns the model and the keyword arguments of one call.
    build: Callable[[bool], tuple[nn.Module, dict]]
    stack: str = "alone"
    # For `torch.compile`.
    mode: str | None = None
    dtype: torch.dtype = torch.bfloat16


SHRUNK = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def text(kind, shape, *, lora=False, checkpoints=False, weights=torch.float32, **sizes):
    def build(shrink):
        chosen = SHRUNK | {"vocab_size": 64} if shrink else sizes
        config = transformers.AutoConfig.for_model(kind, use_cache=False, **chosen)
        net = transformers.AutoModelForCausalLM.from_config(config, dtype=weights)
        if checkpoints:
            net.gradient_checkpointing_enable()
        if lora:
            import peft

            net = peft.get_peft_model(net, peft.LoraConfig(r=16, target_modules="all-linear"))
        tokens = torch.randint(config.vocab_size, (2, 8) if shrink else shape)
        return net, {"input_ids": tokens, "labels": tokens}

    return build


def images(kind, count, shrunk):
    def build(shrink):
        sizes = shrunk if shrink else {}
        config = transformers.AutoConfig.for_model(kind, num_labels=1000, **sizes)
        pixels = torch.randn((2, 3, 32, 32) if shrink else (count, 3, 224, 224))
        net = transformers.AutoModelForImageClassification.from_config(config)
        return net, {"pixel_values": pixels, "labels": torch.randint(1000, (len(pixels),))}

    return build


GPT2 = text("gpt2", (8, 1024))
ONE_BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
}
WORKLOADS = {
    "gpt2": Workload(GPT2),
    "gpt2-ddp": Workload(GPT2, "ddp"),
    "gpt2-fsdp2": Workload(GPT2, "fsdp2"),
    "gpt2-compiled": Workload(GPT2, mode="default"),
    "gpt2-cuda-graphs": Workload(text("gpt2", (4, 256)), mode="reduce-overhead"),
    "vit-b": Workload(images("vit", 128, SHRUNK | {"image_size": 32})),
    "resnet-50": Workload(
        images("resnet", 128, {"depths": [1], "hidden_sizes": [16]}), "ddp", dtype=torch.float16
    ),
    "llama-1b": Workload(text("llama", (4, 2048), **ONE_BILLION), "ddp"),
    "llama-1b-lora": Workload(
        text("llama", (2, 512), lora=True, weights=torch.bfloat16, **ONE_BILLION)
    ),
    "llama-7b": Workload(
        text("llama", (2, 2048), checkpoints=True, weights=torch.bfloat16), "fsdp2"
    ),
}
