import pytest
import torch
import torch.nn.functional as F
from torch import nn

from agent.findings import Around, batch, source_of, train

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")

LABELS, TARGETS = torch.tensor([0, 1, 2, 3, 0, 1]), torch.linspace(0, 1, 6)

MISTAKES = {
    "softmax": lambda out, x: F.cross_entropy(out.softmax(1), LABELS),
    "softmax in a module": lambda out, x: nn.CrossEntropyLoss()(out.softmax(1).view(6, 4), LABELS),
    "softmax by hand": lambda out, x: F.cross_entropy(F.normalize(out.exp(), p=1), LABELS),
    "sigmoid": lambda out, x: nn.BCEWithLogitsLoss()(out.sigmoid()[:, 0], TARGETS),
    "softmax for nll_loss": lambda out, x: F.nll_loss(out.softmax(1), LABELS),
    "shapes": lambda out, x: F.mse_loss(out[:, :1], TARGETS),
    "shapes by hand": lambda out, x: ((out[:, :1] - TARGETS) ** 2).mean(),
}
FINE = {
    "logits": lambda out, x: F.cross_entropy(out, LABELS),
    "log_softmax twice": lambda out, x: F.cross_entropy(out.log_softmax(1), LABELS),
    "soft targets": lambda out, x: F.cross_entropy(out, x.softmax(1)),
    "scaled probabilities": lambda out, x: F.cross_entropy(30 * out.sigmoid(), LABELS),
    "probabilities": lambda out, x: F.binary_cross_entropy(out.sigmoid()[:, 0], TARGETS),
    "only logged": lambda out, x: (F.mse_loss(out[:, :1], TARGETS), out.square().mean())[1],
    "all pairs": lambda out, x: (out[:, 0][:, None] - TARGETS).abs().mean(),
    "equal shapes": lambda out, x: F.mse_loss(out[:, :1], TARGETS[:, None]),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_with_the_call_of_the_loss(either, name):
    train(either.wrap(Around(), deep_every=1000), MISTAKES[name])
    finding = either.only_finding()
    assert (finding.kind, finding.step) == ("loss_mistake", 0)
    assert f'"{name}":' in source_of(finding.cause.site)
    assert name.split()[0] in finding.summary
    assert finding.evidence.fix


def test_a_sigmoid_is_seen_through_ddps_search_for_unused_parameters(solo):
    model = solo.wrap(
        nn.Sequential(Around(), nn.Sigmoid()), {"find_unused_parameters": True}, deep_every=1000
    )
    train(model, lambda out, x: F.binary_cross_entropy_with_logits(out[:, 0], TARGETS))
    assert "result of a sigmoid" in solo.only_finding().summary


@pytest.mark.parametrize("name", FINE)
def test_what_only_looks_like_one(alone, name):
    train(alone.wrap(Around(), deep_every=1000), FINE[name])
    assert alone.findings() == []


def test_ignore_silences_it(alone):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()
    train(alone.wrap(model, deep_every=1000, ignore="loss_mistake"), MISTAKES["softmax"])
    assert alone.findings() == []


@pytest.mark.parametrize(
    ("layer", "named"),
    [(nn.Dropout(), "dropout"), (nn.BatchNorm1d(4), "batch normalisation"), (nn.Dropout(0), None)],
)
def test_training_in_eval_mode_is_an_info_where_the_mode_matters(alone, layer, named):
    train(nn.Sequential(nn.Linear(4, 4), layer).eval())
    expected = [("info", f"the model trains in eval mode, and has {named}")] if named else []
    assert [(each.severity, each.summary) for each in alone.findings()] == expected


@pytest.mark.parametrize("forgotten", [True, False])
def test_train_that_is_forgotten_after_an_evaluation(alone, forgotten):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    optimizer = train(model)
    with torch.no_grad():
        model.eval()(batch(0))
    train(model.train(not forgotten), steps=70, optimizer=optimizer)
    assert [each.kind for each in alone.findings()] == ["loss_mistake"] * forgotten
