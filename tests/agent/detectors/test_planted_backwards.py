"""A backward that is changed by 10% or more, at a random place of a model, is named.

`PLANTINGS=200` runs the long form, which prints its tally with `-s`.
"""

import os
import random
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

from agent.findings import source_of

PLANTINGS = int(os.environ.get("PLANTINGS", "12"))
WIDTH = 16


def attention(x, weight):
    return F.scaled_dot_product_attention(x @ weight, x, x, is_causal=True)


def swiglu(x, weight):
    return F.silu(x @ weight) * x


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1 + weight[0])


# Each takes the hidden state and a square weight.
OPERATIONS = {
    "Linear": lambda x, weight: x @ weight,
    "Gelu": lambda x, weight: F.gelu(x + weight[0]),
    "Relu": lambda x, weight: F.relu(x + weight[0]),
    "Softmax": lambda x, weight: (x @ weight).softmax(-1),
    "LayerNorm": lambda x, weight: F.layer_norm(x, (WIDTH,), 1 + weight[0], weight[1]),
    "Attention": attention,
    "SwiGlu": swiglu,
    "RmsNorm": rms_norm,
}


def derivative(operation, x, weight, upstream):
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in (x, weight)]
        return list(torch.autograd.grad(operation(*leaves), leaves, upstream))


def with_mistake(mistake, dice):
    """Returns a function with the arguments of `derivative`."""
    at, factor = dice.randrange(2), dice.choice([0.5, 0.85, 0.89, 1.11, 1.2, 2])
    constant = torch.arange(WIDTH) % 4 == dice.randrange(4)

    def wrong(operation, x, weight, upstream):
        gradients = derivative(operation, x, weight, upstream)
        if mistake == "scale":
            gradients[at] = gradients[at] * factor
        elif mistake == "dropped term":
            gradients = derivative(operation, x, weight, upstream.masked_fill(constant, 0))
        elif at:
            gradients[1] = gradients[1].T
        else:
            gradients[0] = gradients[0].transpose(1, 2)
        return gradients

    return wrong


def fused(name, backward, errors):
    operation = OPERATIONS[name]

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return operation(x, weight)

        @staticmethod
        def backward(ctx, upstream):
            given, right = (
                f(operation, *ctx.saved_tensors, upstream) for f in (backward, derivative)
            )
            pairs = zip(given, right, strict=True)
            errors.append(max(float((a - b).float().norm() / b.float().norm()) for a, b in pairs))
            return tuple(given)

    Fused.__name__ = name
    return Fused


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        return x + self.function.apply(x, self.weight)


def plant(audit, seed):
    """Returns the planted layer's path, and the error that its backward really had."""
    dice, errors = random.Random(seed), []
    torch.manual_seed(seed)
    dtype, names = (torch.float32, torch.bfloat16)[seed % 2], dice.sample(sorted(OPERATIONS), 4)
    planted, mistake = dice.randrange(4), dice.choice(["scale", "dropped term", "transpose"])
    layers = [
        Layer(
            fused(
                name,
                *((with_mistake(mistake, dice), errors) if at == planted else (derivative, [])),
            )
        )
        for at, name in enumerate(names)
    ]
    net = nn.Sequential(nn.Embedding(20, WIDTH), *layers, nn.Linear(WIDTH, 20)).to(dtype)
    model = audit.attach(net, check=True, deep_every=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        tokens = torch.randint(20, (3, WIDTH))
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).float().flatten(0, 1), tokens.roll(1).flatten()).backward()
        optimizer.step()
    return (str(planted + 1), names[planted]), min(errors), f"{dtype} {mistake}"


def test_planted_mistakes_are_named_and_no_other_layer_is(solo):
    tally, seed, seen = Counter(), 0, 0
    while tally.total() < PLANTINGS:
        (place, error, what), seed = plant(solo, seed), seed + 1
        findings = solo.findings()[seen:]
        seen += len(findings)
        alarms = [each for each in findings if each.severity != "info"]
        assert {(each.cause.module, each.cause.op) for each in alarms} <= {place}, seed - 1
        assert all("function.apply" in source_of(each.cause.site) for each in alarms)
        if error >= 0.1:
            tally[what, "named" if alarms else f"missed {place[1]} at seed {seed - 1}"] += 1
    print(*sorted(tally.items()), sep="\n")
    named = sum(count for (_, result), count in tally.items() if result == "named")
    assert named >= 0.95 * PLANTINGS
