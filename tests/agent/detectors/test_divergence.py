"""A rate that is too high, the line search that only looks like one, and the trials of a sweep."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from agent.findings import source_of
from cli.harness import in_process, query
from gradaudit.report.spool import read_spooled, spooled_files
from gradaudit_auditor.offline import import_batches


class Regressor(nn.Sequential):
    def __init__(self, width=32):
        super().__init__(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 1))


def fit(model, rate, *, clear=True, huge_row=None):
    inputs = torch.randn(640, 8)
    targets = 3 * inputs.sum(1, keepdim=True)
    if huge_row is not None:
        inputs[huge_row] = 1e30
    optimizer = torch.optim.SGD(model.parameters(), rate)  # optimizer
    for x, y in DataLoader(TensorDataset(inputs, targets), batch_size=16):
        if clear:
            optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()


def nonfinite(running):
    return [each for each in running.findings() if each.kind == "nonfinite"]


def test_a_divergence_names_the_rate_and_the_optimizer_and_no_samples(either):
    fit(either.wrap(Regressor()), 0.6)
    finding = nonfinite(either)[0]
    divergence = finding.evidence.divergence
    assert finding.summary == (
        f"the run diverged from step {divergence.step}, at a learning rate of 0.6"
    )
    assert divergence.step < min(3, finding.step)
    assert "Lower the learning rate" in finding.evidence.fix
    assert not finding.cause.rows
    assert not finding.evidence.samples


def test_a_divergence_that_stays_finite_is_a_spike_that_says_so(alone):
    model, x = nn.Linear(1, 1, bias=False), torch.ones(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for step in range(42):
        optimizer.zero_grad()
        curvature = 0.01 if step < 30 else 3.0
        (curvature * model(x).square().mean()).backward()
        optimizer.step()
    finding = alone.only_finding()
    assert finding.kind == "gradient_spike"
    assert finding.summary == "the run diverged from step 30, at a learning rate of 1"


def test_a_huge_sample_is_no_divergence(alone):
    fit(Regressor(), 0.01, huge_row=500)
    finding = nonfinite(alone)[0]
    assert not finding.evidence.HasField("divergence")
    assert finding.cause.rows == [500]


@pytest.mark.parametrize(("name", "spikes"), [("LBFGS", 0), ("SGD", 1)])
def test_a_line_search_may_try_a_far_point(alone, name, spikes):
    model, x = Regressor(), torch.randn(32, 8)
    settings = {"max_iter": 1} if name == "LBFGS" else {}
    optimizer = getattr(torch.optim, name)(model.parameters(), 1e-6, **settings)
    for step in range(32):

        def closure(factor=1000 if step == 30 else 1):
            optimizer.zero_grad()
            loss = factor * model(x).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
    assert [each.kind for each in alone.findings()] == ["gradient_spike"] * spikes


def stored(running, folder):
    running.close()
    batches = list(map(read_spooled, spooled_files(running.folder)))
    assert import_batches(folder / ".gradaudit/store/node.1.db", batches) == 0
    return query(folder, "incidents")


def shown(folder, incident):
    return " ".join(in_process(folder, "show", incident["id"]).stdout.split())


def test_each_trial_of_a_sweep_has_its_own_incident(alone, tmp_path, monkeypatch):
    class Swept(Regressor):
        """The models of a class are numbered over the whole process, with those of other tests."""

    monkeypatch.setattr("gradaudit.model.keys._MOST_TRIALS", 100_000)
    for width, rate in ((16, 0.01), (32, 0.6), (64, 0.9), (8, 0.01)):
        fit(Swept(width), rate)  # trial
    incidents = sorted(stored(alone, tmp_path), key=lambda each: each["trial"]["number"])
    assert [(x["trial"]["number"], x["trial"]["learning_rate"]) for x in incidents] == [
        (2, 0.6),
        (3, 0.9),
    ]
    assert [each["recurrence_count"] for each in incidents] == [0, 0]
    built = incidents[0]["trial"]["site"]
    assert linecache.getline(built["file"], built["line"]).endswith("# trial\n")
    assert incidents[0]["trial"]["superseded"]
    text = shown(tmp_path, incidents[0])
    assert "of Swept #2 (lr 0.6, built at " in text
    assert "# optimizer" in text
    assert "this optimizer's updates made it diverge" in text
    assert "restart from a checkpoint from before step 1" in text
    assert "loaded or set" not in text
    assert source_of(nonfinite(alone)[0].evidence.divergence.site).endswith("# optimizer")


def test_a_spike_and_a_divergence_point_to_the_stale_gradient_behind_them(alone, tmp_path):
    fit(Regressor(16), 0.05, clear=False)
    by_kind = {each["kind"]: each for each in stored(alone, tmp_path)}
    cause = by_kind.pop("stale_gradient")
    assert cause["symptom_of"] is None
    assert set(by_kind) == {"gradient_spike", "nonfinite"}
    for effect in by_kind.values():
        assert effect["symptom_of"] == {"incident": cause["id"], "kind": cause["kind"]}
        assert f"an effect of the stale_gradient in {cause['id']}" in shown(tmp_path, effect)
