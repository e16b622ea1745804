import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, StepLR

from agent.findings import Around, source_of

# A span must be reported within so many steps of its start.
PROMPT = 100


def loss_of(model):
    return (model(torch.randn(6, 4)) - torch.randn(6, 4)).square().mean()


def sgd(model, rate=0.01):
    return torch.optim.SGD(model.parameters(), rate)  # optimizer


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def warning_so_far(running):
    """The one that was published while the run went on."""
    (finding,) = running.findings_so_far()
    assert (finding.kind, finding.severity) == ("not_learning", "warning")
    assert finding.evidence.fix
    return finding


def test_an_optimizer_that_is_never_stepped(either):
    model = either.wrap(Around())
    optimizer = sgd(model)
    for _ in range(PROMPT):
        optimizer.zero_grad()
        loss_of(model).backward()
    finding = warning_so_far(either)
    assert (finding.summary, finding.step) == ("the optimizer is never stepped", 0)


def test_with_no_zero_grad_either_it_shows_when_the_run_ends(alone):
    model = Around()
    optimizer = sgd(model)
    for _ in range(70):
        loss_of(model).backward()
    finding = alone.only_finding()
    assert "only add up" in finding.evidence.why
    assert source_of(finding.cause.site).endswith("# optimizer")
    assert not optimizer.state


@pytest.mark.parametrize("to_none", [True, False])
def test_zero_grad_between_backward_and_the_update(either, to_none):
    model = either.wrap(Around())
    optimizer = sgd(model)
    for _ in range(PROMPT):
        loss_of(model).backward()
        optimizer.zero_grad(set_to_none=to_none)  # too early
        optimizer.step()
    finding = warning_so_far(either)
    assert finding.step == 0
    assert source_of(finding.cause.site).endswith("# too early")


@pytest.mark.parametrize("first", [0, 30])
def test_every_label_is_ignored(either, first):
    model = either.wrap(Around())
    optimizer = sgd(model)
    for labels in [torch.full((6,), 1)] * first + [torch.full((6,), -100)] * PROMPT:
        update(optimizer, F.cross_entropy(model(torch.randn(6, 4)), labels))  # loss
    finding = warning_so_far(either)
    assert (finding.step, finding.summary[:22]) == (first, "every label is ignored")
    assert source_of(finding.cause.site).endswith("# loss")


def test_labels_that_the_step_itself_masks(alone):
    model = Around()
    optimizer = sgd(model)
    for _ in range(12):
        scores = model(torch.randn(6, 4))
        update(optimizer, F.cross_entropy(scores, torch.ones(6).long() - 101))
    assert alone.only_finding().summary == "the loss is NaN, and the gradient is 0 in every step"


@pytest.mark.parametrize("steps", [12, PROMPT], ids=["a short run", "a long run"])
def test_every_advantage_is_zero(alone, steps):
    model = Around()
    optimizer = sgd(model)
    for _ in range(steps):
        advantages = torch.zeros(6)
        update(optimizer, (model(torch.randn(6, 4)).log_softmax(1)[:, 0] * advantages).mean())
    finding = alone.only_finding()
    assert finding.summary == "the loss is 0, and the gradient is 0 in every step"
    assert "rewards" in finding.evidence.fix


def test_a_warm_up_that_is_never_stepped(either):
    model = either.wrap(Around())
    optimizer = sgd(model)
    LambdaLR(optimizer, lambda step: min(1, step / 10))  # scheduler
    for _ in range(PROMPT):
        update(optimizer, loss_of(model))
    finding = warning_so_far(either)
    assert finding.summary == "the learning rate has been 0 since the first update"
    assert source_of(finding.cause.site).endswith("# scheduler")


SCHEDULES_OF_EPOCHS = {
    "steps": lambda optimizer: StepLR(optimizer, 3),
    "a line": lambda optimizer: LinearLR(optimizer, 1, 0, 10),
}


@pytest.mark.parametrize("schedule", SCHEDULES_OF_EPOCHS)
def test_an_epochs_scheduler_that_is_stepped_on_every_batch(alone, schedule):
    model = Around()
    optimizer = sgd(model)
    scheduler = SCHEDULES_OF_EPOCHS[schedule](optimizer)
    for _ in range(PROMPT):
        update(optimizer, loss_of(model))
        scheduler.step()  # each batch
    finding = warning_so_far(alone)
    assert "once in each epoch" in finding.evidence.fix
    assert source_of(finding.cause.site).endswith("# each batch")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_layer_whose_units_are_all_dead(either, in_place):
    net = Around(lambda hidden, x: F.relu(hidden, in_place))
    nn.init.constant_(net.first.bias, -50)
    model = either.wrap(net)
    optimizer = sgd(model)
    for _ in range(PROMPT):
        update(optimizer, loss_of(model))
    finding = warning_so_far(either)
    assert (finding.cause.module, finding.cause.tensor) == ("first", "first.weight")


def test_a_layer_that_dies_during_training(alone):
    model = Around(lambda hidden, x: hidden.relu())
    optimizer = sgd(model)
    for step in range(40 + PROMPT):
        if step == 40:
            nn.init.constant_(model.first.bias, -50)
        update(optimizer, loss_of(model))
    assert warning_so_far(alone).cause.module == "first"


def test_a_rate_that_rises_after_all_leaves_no_warning(alone):
    model = Around()
    optimizer = sgd(model)
    scheduler = LambdaLR(optimizer, lambda epoch: epoch)
    for steps in (80, 30):
        for _ in range(steps):
            update(optimizer, loss_of(model))
        scheduler.step()
    assert [(each.severity, each.resolved) for each in alone.findings()] == [("info", True)]


@pytest.mark.parametrize("ignore", ["not_learning", "not_learning:first"])
def test_ignore_silences_it(alone, ignore):
    model = alone.wrap(Around(lambda hidden, x: hidden.relu()), ignore=ignore)
    nn.init.constant_(model.first.bias, -50)
    optimizer = sgd(model)
    for _ in range(PROMPT):
        update(optimizer, loss_of(model))
    assert alone.findings() == []


def warm_up_and_decay(model):
    optimizer = sgd(model)
    scheduler = LambdaLR(optimizer, lambda step: min(step / 80, (120 - step) / 40))
    for _ in range(120):
        update(optimizer, loss_of(model))
        scheduler.step()


def cosine_to_zero(model):
    optimizer = sgd(model)
    scheduler = CosineAnnealingLR(optimizer, 8)
    for _ in range(8):
        for _ in range(12):
            update(optimizer, loss_of(model))
        scheduler.step()


def a_last_layer_that_starts_at_zero(model):
    nn.init.zeros_(model.last.weight)
    optimizer = sgd(model)
    for _ in range(PROMPT):
        update(optimizer, loss_of(model))


def most_batches_have_no_signal(model):
    optimizer = sgd(model)
    for step in range(PROMPT):
        update(optimizer, loss_of(model) * (step % 12 == 9))


def saliency(model):
    optimizer = sgd(model)
    for _ in range(PROMPT):
        optimizer.zero_grad()
        model(torch.randn(6, 4, requires_grad=True)).sum().backward()


def long_accumulation(model):
    optimizer = sgd(model)
    for _ in range(130):
        loss_of(model).backward()
    optimizer.step()


def updates_by_hand(model):
    optimizer = sgd(model)
    for _ in range(PROMPT):
        optimizer.zero_grad()
        loss_of(model).backward()
        with torch.no_grad():
            for each in model.parameters():
                each -= 0.01 * each.grad


FINE = [
    *(warm_up_and_decay, cosine_to_zero, a_last_layer_that_starts_at_zero),
    *(most_batches_have_no_signal, saliency, long_accumulation, updates_by_hand),
]


@pytest.mark.parametrize("loop", FINE)
def test_what_only_looks_like_it(alone, loop):
    loop(Around(lambda hidden, x: hidden.relu()))
    assert alone.findings() == []
