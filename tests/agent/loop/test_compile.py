"""Compiled code gets no extra graphs, and its faults are still named."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from agent.findings import Around, batch, source_of
from gradaudit.startup import patches


def risky(h, x):
    return ((h.square() + 1) * x).sqrt()  # fault


def loss_of(out):
    return out.square().mean()


def outside(wrap, compile):
    model = compile(wrap(Around(risky)))
    return model, lambda x: loss_of(model(x)).backward()


def inside(wrap, compile):
    model = wrap(compile(Around(risky), fullgraph=True))
    return model, lambda x: loss_of(model(x)).backward()


def one_part(wrap, compile):
    model = wrap(Around(compile(risky, fullgraph=True)))
    return model, lambda x: loss_of(model(x)).backward()


def the_loss(wrap, compile):
    model, compiled = wrap(Around()), compile(lambda out, x: loss_of(risky(out, x)), fullgraph=True)
    return model, lambda x: compiled(model(x), x).backward()


def model_and_loss(wrap, compile):
    model = wrap(Around(risky))
    compiled = compile(lambda x: loss_of(model(x)))
    return model, lambda x: compiled(x).backward()


def with_backward(wrap, compile):
    model = wrap(Around(risky))
    return model, compile(lambda x: loss_of(model(x)).backward())


ARRANGEMENTS = [outside, inside, one_part, the_loss, model_and_loss, with_backward]


def run(arrangement, wrap, zero_at):
    torch.compiler.reset()
    torch.manual_seed(0)
    counter = CompileCounterWithBackend("aot_eager")
    model, step = arrangement(
        wrap, lambda f, **options: torch.compile(f, backend=counter, **options)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number in range(5):
        optimizer.zero_grad()
        step(batch(number, zero_at=zero_at))
        optimizer.step()
    return counter.frame_count, [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_the_same_graphs_and_weights(either, arrangement):
    plain = run(arrangement, either.unaudited, -1)
    patches.install(automatic=False)  # Before anything is compiled.
    assert run(arrangement, lambda net: either.wrap(net, deep_every=1000), -1) == plain
    assert either.findings() == []


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_a_fault_is_named_and_skipped_with_no_new_graph(either, arrangement):
    graphs, _ = run(arrangement, either.unaudited, -1)
    patches.install(automatic=False)  # Before anything is compiled.
    audited, weights = run(arrangement, lambda net: either.wrap(net, on_nonfinite="skip"), 2)
    finding = either.only_finding()
    assert (finding.step, finding.cause.op) == (2, "SqrtBackward0"), finding
    assert "# fault" in source_of(finding.cause.site)
    assert (audited, "nan" in str(weights)) == (graphs, False)
