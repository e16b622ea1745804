import pytest
import torch
from torch import nn

from agent.findings import Around, source_of


@pytest.fixture(params=["ddp", "bucket views", "no wrapper"])
def model(request, solo):
    if request.param == "no wrapper":
        return solo.attach(Around())
    return solo.wrap(Around(), {"gradient_as_bucket_view": request.param == "bucket views"})


def backward(model):
    loss = model(torch.randn(6, 4)).square().mean()
    loss.backward()
    return loss


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


@pytest.mark.parametrize("first", [1, 7, 11])
def test_the_first_step_that_nothing_cleared(solo, model, first):
    optimizer = sgd(model.parameters())
    for step in range(12):
        if step < first:
            optimizer.zero_grad()
        backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # again
    finding = solo.only_finding()
    assert (finding.kind, finding.step) == ("stale_gradient", first)
    assert finding.cause.tensor == "first.weight"
    assert source_of(finding.cause.site).endswith("# again")


def test_one_of_two_optimizers(solo, model):
    parameters = list(model.parameters())
    cleared, forgotten = sgd(parameters[:2]), sgd(parameters[2:])
    for _ in range(4):
        cleared.zero_grad()
        backward(model)
        cleared.step()
        forgotten.step()
    finding = solo.only_finding()
    assert (finding.step, finding.evidence.parameters) == (1, ["last.weight", "last.bias"])


def test_two_steps_for_one_backward(solo, model):
    optimizer = sgd(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        backward(model)
        optimizer.step()
        optimizer.step()
    assert "steps twice" in solo.only_finding().evidence.why


def test_ignore_silences_it(solo):
    model = solo.wrap(Around(), ignore="stale_gradient")
    optimizer = sgd(model.parameters())
    for _ in range(4):
        backward(model)
        optimizer.step()
    assert solo.findings() == []


CLEARINGS = {
    "to none": lambda each: setattr(each, "grad", None),
    "in place": lambda each: each.grad.zero_(),
    "through data": lambda each: each.grad.data.zero_(),
    "new zeros": lambda each: setattr(each, "grad", torch.zeros_like(each)),
}


@pytest.mark.parametrize("clear", CLEARINGS)
@pytest.mark.parametrize("before", [0, 1], ids=["accumulation", "after another's backward"])
def test_every_way_to_clear_is_fine(solo, model, clear, before):
    optimizer = sgd(model.parameters())
    backward(model)
    for _ in range(7):
        for number in range(3):
            for each in model.parameters() if number == before else ():
                CLEARINGS[clear](each)
            backward(model)
        optimizer.step()
    assert solo.findings() == []


def test_gradients_that_the_script_writes_are_fine(solo):
    model = solo.attach(Around())
    parameters = list(model.parameters())
    optimizer = sgd(parameters)
    backward(model)
    for _ in range(6):
        gradients = torch.autograd.grad(model(torch.randn(6, 4)).sum(), parameters)
        for each, gradient in zip(parameters, gradients, strict=True):
            each.grad.data.copy_(gradient.sign())
        optimizer.step()
    assert solo.findings() == []


def test_gradients_that_are_copied_from_another_model_are_fine(solo):
    model, inner = solo.attach(Around()), Around()
    optimizer = sgd(model.parameters())
    backward(model)
    for _ in range(6):
        inner.zero_grad()
        backward(inner)
        for each, source in zip(model.parameters(), inner.parameters(), strict=True):
            each.grad.copy_(source.grad)
        optimizer.step()
    assert solo.findings() == []


def test_a_closure_is_fine(solo, model):
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)

    def closure():
        optimizer.zero_grad(set_to_none=False)
        return backward(model)

    for _ in range(3):
        optimizer.step(closure)
    assert [each.kind for each in solo.findings() if each.kind != "gradient_spike"] == []
