"""On an accelerator a step is judged after its update. It must get the same finding as at once."""

import math

import pytest
import torch
from torch import nn

from agent.findings import Around, batch, source_of, train
from gradaudit.measure import weight_copies
from gradaudit.startup.attachment import ATTACHMENT

pytestmark = pytest.mark.usefixtures("device")


def sqrt_at_zero(h, x):
    return (h * x).square().sqrt()  # fault


def names_the_fault(finding, step=2):
    assert (finding.kind, finding.step, finding.verdict) == ("nonfinite", step, "reproduced")
    assert (finding.cause.op, list(finding.evidence.samples)) == ("SqrtBackward0", [3])
    assert "# fault" in source_of(finding.cause.site)


def forward_and_backward(model, step):
    model.zero_grad()
    model(batch(step)).square().mean().backward()


@pytest.mark.parametrize("queries", [None, 1, 2, 3])
@pytest.mark.parametrize("steps", [3, 4, 6], ids=["last", "last but one", "in the middle"])
def test_a_fault_has_its_own_step_whenever_the_numbers_arrive(either, device, queries, steps):
    device.queries_needed = queries
    train(either.wrap(Around(sqrt_at_zero)), steps=steps)
    names_the_fault(finding := either.only_finding())
    assert (finding.count, finding.evidence.weights_poisoned) == (steps - 2, True)


def test_the_update_does_not_wait_for_the_verdict(either):
    model = either.wrap(Around(sqrt_at_zero))
    optimizer = train(model, steps=3)
    assert ATTACHMENT.agent.verdicts.pending is not None
    assert optimizer.param_groups[0]["params"][0].isnan().any()
    names_the_fault(either.only_finding())


def test_a_fault_is_named_though_the_next_forward_raises_on_its_nan(either):
    def checked(h, x):
        assert h.isfinite().all()
        return sqrt_at_zero(h, x)

    with pytest.raises(AssertionError):
        train(either.wrap(Around(checked)))
    names_the_fault(either.only_finding())


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_hides_no_fault(either, clip):
    model = either.wrap(Around(sqrt_at_zero))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(8):
        forward_and_backward(model, step - 3 + 9 * (step < 3))
        clip(model.parameters(), 0.1)
        optimizer.step()
    names_the_fault(either.only_finding(), step=5)


def test_a_script_that_writes_the_weights_after_the_update_gets_the_steps_own_replay(either):
    net = Around(sqrt_at_zero)
    net.frozen = nn.Parameter(torch.ones(4), requires_grad=False)
    net.first.register_forward_hook(lambda _module, _args, out: out / net.frozen)
    model = either.wrap(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(3):
        forward_and_backward(model, step)
        optimizer.step()
    with torch.no_grad():
        net.frozen.fill_(math.nan)
    names_the_fault(either.only_finding())


def test_weights_that_are_too_large_to_copy_are_judged_before_the_update(either, monkeypatch):
    monkeypatch.setattr(weight_copies, "MAX_COPIED_BYTES", 16)
    train(model := either.wrap(Around(sqrt_at_zero)), steps=3)
    assert (ATTACHMENT.agent.verdicts.pending, model.training) == (None, True)
    names_the_fault(either.only_finding())


def test_skip_still_acts_before_the_update(either):
    train(either.wrap(net := Around(sqrt_at_zero), on_nonfinite="skip"))
    names_the_fault(either.only_finding())
    assert all(each.isfinite().all() for each in net.parameters())


def test_a_device_that_never_finishes_delays_the_exit_by_the_deadline_alone(either, device, caplog):
    _optimizer = train(_model := either.wrap(Around(), diagnose_seconds=1))
    device.has_hung = True
    assert either.findings() == []
    assert "never finished the last backward" in caplog.text
