"""Parameters that get no gradient, and parameters that DDP does not know."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from agent.findings import Around, batch, source_of, train

UNUSED = {"find_unused_parameters": True}


def detached(h, x):
    h.detach().norm()
    return h.detach() + x  # cut


def through_data(h, x):
    return h.data * 2  # cut


def by_argmax(h, x):
    return x * h.argmax(1, keepdim=True)  # cut


def by_rounding(h, x):
    return h.round()  # cut


def through_numpy(h, x):
    return torch.from_numpy(h.detach().numpy())  # cut


def through_python(h, x):
    return x * torch.tensor(h.sum().item())  # cut


@pytest.mark.parametrize(
    "cut", [detached, through_data, by_argmax, by_rounding, through_numpy, through_python]
)
def test_the_line_that_cuts_the_gradient_is_named(either, cut):
    train(either.wrap(Around(cut), UNUSED, deep_every=1))
    finding = either.only_finding()
    assert (finding.kind, finding.step, finding.count) == ("missing_gradient", 0, 4)
    assert (finding.cause.tensor, finding.cause.module) == ("first.weight", "")
    assert "# cut" in source_of(finding.cause.site)


def test_a_cut_that_makes_ddp_raise_is_one_error(solo):
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        train(solo.wrap(Around(detached), deep_every=1))
    finding = solo.only_finding()
    assert (finding.kind, finding.severity, finding.step) == ("missing_gradient", "error", 0)
    assert "# cut" in source_of(finding.cause.site)


def test_a_cut_that_begins_between_deep_audits_is_named_by_a_replay(solo):
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        train(solo.wrap(Around(lambda h, x: h if x.all() else detached(h, x))))
    finding = solo.only_finding()
    assert (finding.step, finding.cause.op, finding.cause.module) == (2, "detach", "")
    assert "# cut" in source_of(finding.cause.site)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_module_that_is_skipped_on_a_later_step(solo, set_to_none):
    model = solo.wrap(Around(lambda h, x: h if x.all() else x))
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        for step in range(4):
            model.zero_grad(set_to_none)
            model(batch(step)).sum().backward()
    finding = solo.only_finding()
    assert (finding.step, list(finding.evidence.parameters)) == (2, ["first.weight", "first.bias"])


def test_silencing_one_missing_parameter_leaves_the_others(solo):
    model = solo.wrap(Around(lambda h, x: x), ignore="missing_gradient:*.weight")
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        train(model)
    assert list(solo.only_finding().evidence.parameters) == ["first.bias"]


def test_two_backwards_that_finish_the_reduction_together_are_fine(solo):
    class TwoHeads(Around):
        def forward(self, x):
            return self.first(x), self.last(x)

    model = solo.wrap(TwoHeads(), deep_every=1)
    for step in range(3):
        for out in model(batch(step)):
            out.sum().backward()
    assert solo.findings() == []


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    "middle",
    [
        lambda h, x: h + (h.round() - h).detach(),
        lambda h, x: Through.apply(h),
        lambda h, x: h * (h > 0),
        lambda h, x: x + torch.zeros_like(h),
        lambda h, x: checkpoint(torch.tanh, h, use_reentrant=True) + h.detach(),
    ],
)
def test_a_path_that_remains_or_a_value_that_is_unused_is_fine(solo, middle):
    train(solo.wrap(Around(middle), UNUSED, deep_every=1))
    assert solo.findings() == []


def test_a_cut_parameter_that_no_optimizer_has_is_fine(solo):
    model = solo.wrap(net := Around(detached), UNUSED, deep_every=1)
    train(model, optimizer=torch.optim.SGD(net.last.parameters(), lr=0.1))
    assert solo.findings() == []


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4) for _ in range(2)]  # built

    def forward(self, h, x):
        return self.layers[1](self.layers[0](h))


class Lazy(nn.Module):
    def forward(self, h, x):
        if not hasattr(self, "layer"):
            self.layer = nn.Linear(4, 4)  # built
        return self.layer(h)


class Fresh(nn.Module):
    def forward(self, h, x):
        return h * nn.Parameter(torch.ones(4))  # built


@pytest.mark.parametrize("kind", [Listed, Lazy, Fresh])
def test_the_line_that_built_an_unregistered_layer_is_named(solo, kind):
    solo.wrap(Around(), deep_every=1)  # The agent sees only layers that are built after it loads.
    train(solo.wrap(Around(kind()), deep_every=1))
    finding = solo.only_finding()
    assert (finding.kind, finding.cause.module) == ("unregistered_parameter", "middle")
    assert "# built" in source_of(finding.cause.site)


def test_another_models_and_a_losss_parameters_are_fine(solo):
    other, criterion, teacher = solo.wrap(Around(), deep_every=1), nn.Linear(4, 4), Listed()
    for layer in teacher.layers:
        layer.requires_grad_(False)
    net = Around(lambda h, x: teacher(criterion(other.module(h)), x))
    train(
        solo.attach(DistributedDataParallel(net), deep_every=1), lambda out, x: criterion(out).sum()
    )
    assert solo.findings() == []
