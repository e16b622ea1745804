"""The models whose steps are timed, each with a batch of the size asked for."""

import torch
import torch.distributed as dist
from torch import nn


class Transformer(nn.Module):
    def __init__(self, width, layers, vocabulary, heads):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, batch_first=True)
                for _ in range(layers)
            )
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))).flatten(0, 1)


def transformer(sequences, width=256, layers=6, vocabulary=1000, heads=4, length=128):
    tokens, labels = torch.randint(vocabulary, (2, sequences, length))
    return Transformer(width, layers, vocabulary, heads), (tokens, labels.flatten())


def convnet(images):
    layers, channels = [], 3
    for width, stride in ((32, 1), (64, 2), (128, 2), (128, 1), (256, 2), (256, 1)):
        layers += [nn.Conv2d(channels, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    return net, (torch.randn(images, 3, 32, 32), torch.randint(10, (images,)))


class Llama(nn.Module):
    """As deep as a real one and very thin, so that what the agent pays for each module shows."""

    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        self.inner = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=32, **sizes))

    def forward(self, tokens):
        return self.inner(input_ids=tokens, use_cache=False).logits.flatten(0, 1)


def thin_llama(sequences):
    tokens, labels = torch.randint(64, (2, sequences, 16))
    return Llama(), (tokens, labels.flatten())


def thin_convnet(images):
    """As many normalisations, each with its buffers, as ResNet-50 has."""
    blocks = ((nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(53))
    net = nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten())
    return net, (torch.randn(images, 8, 4, 4), torch.randint(10, (images,)))


def narrow(rows, depth=300):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(64, 64), nn.Tanh())]
    for linear in layers[::2]:  # Default weights make the gradient vanish into slow denormals.
        nn.init.orthogonal_(linear.weight)
        nn.init.zeros_(linear.bias)
    return nn.Sequential(*layers), (torch.randn(rows, 64), torch.randint(64, (rows,)))


def simulate(operations=10_000):
    """The small operations that an environment makes between two steps of its policy."""
    position, velocity = torch.zeros(64, 3), torch.ones(64, 3)
    for _ in range(operations // 4):
        velocity = torch.tanh(velocity - position)
        position = position + velocity * 0.01


def share_metrics(collectives=100):
    for _ in range(collectives):
        dist.all_reduce(torch.ones(1))


# What a script does in each step besides training.
CHORES = {
    "simulator": simulate,
    "narrow-collectives": share_metrics,
    "transformer-collectives": share_metrics,
}
MODELS = {
    "narrow-collectives": lambda batch: narrow(batch, depth=30),
    "transformer-collectives": transformer,
    "10000-tensors": lambda batch: narrow(batch, depth=5000),
    "simulator": lambda batch: narrow(batch, depth=3),
    "transformer": transformer,
    "transformer-2m": lambda batch: transformer(batch, width=152),
    "transformer-20m": lambda batch: transformer(batch, width=512),
    "convnet": convnet,
    "thin-llama": thin_llama,
    "thin-convnet": thin_convnet,
    "tiny": lambda batch: narrow(batch, depth=3),
    "narrow": narrow,
    "narrow-short": lambda batch: narrow(batch, depth=30),
}
