"""Detectors stand apart: from each other, from the policy, and from the count of rounds."""

import re
from pathlib import Path

import pytest
import torch

from agent.findings import Around, batch, train
from gradaudit import detectors
from gradaudit.detectors.nonfinite import NonFinite
from gradaudit.guard import ERRORS
from gradaudit.measure.transfer import Transfer
from gradaudit.startup.attachment import ATTACHMENT
from gradaudit_protos import kinds

ARCHITECTURE = Path(__file__).parents[3] / "docs" / "architecture.md"


def divide(h, x):
    return h * x / x.sum(1, keepdim=True)


def the_model():
    (model,) = ATTACHMENT.agent.models
    return model


def test_one_that_raises_is_switched_off_alone_and_skip_goes_on(either, monkeypatch, caplog):
    calls = []
    monkeypatch.setattr(NonFinite, "after_backward", lambda *_: calls.append(1) or 1 / 0)
    net = Around(lambda h, x: divide(h, x) + net.frozen(h).detach())
    net.frozen = torch.nn.Linear(4, 4)
    train(either.wrap(net, {"find_unused_parameters": True}, on_nonfinite="skip", deep_every=1))
    assert (len(calls), ERRORS.count) == (1, 1)
    assert "the NonFinite detector failed, and is off" in caplog.text
    assert [finding.kind for finding in either.findings()] == ["missing_gradient"]
    assert all(each.isfinite().all() for each in net.parameters())
    ERRORS.count = 0


@pytest.mark.usefixtures("verdict_at_once")
def test_a_round_that_cannot_be_measured_still_counts(solo, monkeypatch):
    optimizer = train(model := solo.wrap(Around(divide)), steps=1)
    with monkeypatch.context() as patched:
        patched.setattr(Transfer, "read", lambda self: 1 / 0)
        train(model, steps=1, optimizer=optimizer)
    train(model, steps=1, batches=lambda _: batch(2), optimizer=optimizer)
    finding = solo.only_finding()
    assert (finding.round, finding.step, ERRORS.count) == (2, 2, 1)
    ERRORS.count = 0


def test_a_poisoned_model_hides_no_fault_of_another(either):
    first, second = either.wrap(Around(divide)), either.wrap(Around(lambda h, x: h * x.log()))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (first, second)]
    for step in range(7):
        for model, optimizer, bad in zip((first, second), optimizers, (2, 5), strict=True):
            train(model, steps=1, batches=lambda _: batch(step, zero_at=bad), optimizer=optimizer)  # noqa: B023
    assert [(each.step, each.cause.op) for each in either.findings()] == [(2, "div"), (5, "log")]


def test_a_poisoned_teacher_is_no_second_fault(either):
    teacher, student = either.wrap(Around(divide)), either.wrap(Around())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (teacher, student)]
    for step in range(5):
        train(teacher, steps=1, batches=lambda _: batch(step), optimizer=optimizers[0])  # noqa: B023
        with torch.no_grad():
            target = teacher(batch(9))
        train(student, steps=1, batches=lambda _: target, optimizer=optimizers[1])  # noqa: B023
    assert either.only_finding().cause.op == "div"


@pytest.mark.parametrize(("factor", "spikes"), [(3, 0), (1e5, 1)])
def test_a_spike_is_a_warning_with_its_norms(either, factor, spikes):
    def batches(step):
        return batch(step, zero_at=-1) * (factor if step == 12 else 1)

    model = either.wrap(Around())
    train(model, steps=13, batches=batches, optimizer=torch.optim.SGD(model.parameters(), lr=1e-30))
    findings = either.findings()
    assert [(each.kind, each.step) for each in findings] == [("gradient_spike", 12)] * spikes
    for finding in findings:
        assert finding.evidence.norm > 1000 * finding.evidence.usual_norm > 0


def test_with_no_peers_a_norm_that_the_run_has_seen_before_is_no_spike(alone):
    def batches(step):
        return batch(step, zero_at=-1) * (1e4 if step % 12 == 0 else 1)

    net = Around()
    train(net, steps=40, batches=batches, optimizer=torch.optim.SGD(net.parameters(), lr=1e-30))
    assert alone.findings() == []


def test_a_bypassed_wrapper_is_told_and_its_gradients_are_measured(solo):
    model = solo.wrap(Around(divide))
    optimizer = train(model.module, steps=2)
    assert (the_model().backend.peers.bypassed, the_model().step) == (True, 2)
    train(model.module, steps=1, batches=lambda _: batch(2), optimizer=optimizer)
    finding = solo.only_finding()
    assert (finding.kind, finding.step) == ("nonfinite", 2)


def test_a_skipped_backward_is_told_by_its_step(solo):
    optimizer = train(model := solo.wrap(Around()), steps=2)
    assert the_model().progress.drain().HasField("skipped_backward_step") is False
    model(batch(0))
    train(model, steps=2, optimizer=optimizer)
    assert the_model().progress.drain().skipped_backward_step == 2


def test_progress_has_the_global_step_of_a_resumed_optimizer(either):
    optimizer = torch.optim.Adam((net := Around()).parameters())
    train(either.unaudited(net), steps=20, optimizer=optimizer)
    model = either.wrap(net)
    train(model, steps=7, optimizer=optimizer)
    progress = the_model().progress
    assert (progress.step, progress.global_step) == (7, 27)


def test_the_detector_in_the_docs_runs_as_it_stands(either, monkeypatch):
    declaration, detector = re.findall(r"```python\n(.*?)```", ARCHITECTURE.read_text(), re.DOTALL)
    kind = eval(declaration.strip().rstrip(","), vars(kinds).copy())
    monkeypatch.setitem(kinds.DECLARED, kind.name, kind)
    exec(detector, names := {})
    monkeypatch.setattr(
        "gradaudit.loop.agent.DETECTORS", [*detectors.DETECTORS, names["ZeroGradient"]]
    )
    train(
        either.wrap(Around()),
        lambda out, x: out.sum() * x[3, 0],
        batches=lambda step: batch(min(step, 2)),
    )
    finding = either.only_finding()
    assert (finding.kind, finding.severity, finding.step, finding.count) == (
        kind.name,
        "warning",
        2,
        2,
    )
