"""`torch.func` in the loss."""

import pytest
import torch
from torch import nn

from agent.findings import source_of

SHIFT = [1.0]


def length(row):
    return torch.sqrt(row.square() + SHIFT[0]).sum()  # fault


def through_a_head(out):
    head = nn.Linear(3, 1, bias=False)
    weight = torch.ones(1, 3)
    return length(torch.func.functional_call(head, {"weight": weight}, (out,)))


def times_length(row):
    return length(row) * row.sum()


LOSSES = {
    "vmap": lambda out: torch.vmap(times_length)(out).mean(),
    "grad": lambda out: torch.func.vmap(torch.func.grad(times_length))(out).square().mean(),
    "jacrev": lambda out: torch.func.jacrev(times_length)(out).square().mean(),
    "hessian": lambda out: torch.func.hessian(times_length)(out[0]).square().mean(),
    "jvp": lambda out: torch.func.jvp(times_length, (out,), (torch.ones_like(out),))[1],
    "functional_call": lambda out: through_a_head(out).square(),
}


def train(model, loss, shifts):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for SHIFT[0] in shifts:
        optimizer.zero_grad()
        loss(model(torch.randn(4, 3))).backward()
        optimizer.step()
    return [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize("transform", LOSSES)
def test_the_line_is_named_and_healthy_steps_are_unchanged(either, transform):
    weights = []
    for wrap in (either.unaudited, lambda net: either.wrap(net, deep_every=1)):
        torch.manual_seed(0)
        model = wrap(nn.Linear(3, 3))
        weights.append(train(model, LOSSES[transform], [1.0, 1.0]))
    assert weights[0] == weights[1]
    train(model, LOSSES[transform], [-1e6])
    finding = either.only_finding()
    assert (finding.step, finding.cause.op) == (2, "sqrt")
    assert source_of(finding.cause.site).endswith("# fault")


def test_a_transform_compiles_to_one_graph_as_before(either):
    model = either.wrap(nn.Linear(3, 3))
    loss = torch.compile(LOSSES["grad"], backend="eager", fullgraph=True)
    train(model, loss, [1.0, 1.0])
    assert either.findings() == []


@pytest.mark.slow
def test_a_model_is_exported_between_a_forward_and_its_backward(either):
    model, exported = either.wrap(nn.Linear(3, 3)), nn.Sequential(nn.Embedding(5, 3), nn.Flatten())
    loss = model(torch.randn(4, 3)).sum()
    tokens = torch.arange(4).view(2, 2)
    program = torch.export.export(exported, (tokens[:1],))
    loss.backward()
    assert program.module()(tokens[:1]).equal(exported(tokens[:1]))
    assert either.findings() == []
