"""The models whose steps are timed, each with a batch of the size asked for."""

import torch
from torch import nn


class Transformer(nn.Module):
    def __init__(self, width, layers, vocabulary=1000):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
                for _ in range(layers)
            )
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))).flatten(0, 1)


def transformer(sequences, width=256):
    shape = (sequences, 128)
    return Transformer(width, 6), (torch.randint(1000, shape), torch.randint(1000, shape).flatten())


def convnet(images):
    layers, channels = [], 3
    for width, stride in ((32, 1), (64, 2), (128, 2), (128, 1), (256, 2), (256, 1)):
        layers += [nn.Conv2d(channels, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    return net, (torch.randn(images, 3, 32, 32), torch.randint(10, (images,)))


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


MODELS = {
    "simulator": lambda batch: narrow(batch, depth=3),
    "transformer": transformer,
    "transformer-2m": lambda batch: transformer(batch, width=152),
    "transformer-20m": lambda batch: transformer(batch, width=512),
    "convnet": convnet,
    "tiny": lambda batch: narrow(batch, depth=3),
    "narrow": narrow,
    "narrow-short": lambda batch: narrow(batch, depth=30),
}
