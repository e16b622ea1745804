import copy

import pytest
import torch
from torch import nn

from agent.findings import source_of
from gradaudit.startup import patches


@pytest.fixture(params=["ddp", "no wrapper"])
def audit(request, solo):
    """As under `gradaudit run`, the agent is there before the model and the optimizer are."""
    patches.install(automatic=False)
    return solo.wrap if request.param == "ddp" else solo.attach


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 1))


def train(model, *optimizers, steps=12, after=lambda: None, scale=1):
    for _ in range(steps):
        x = torch.randn(16, 8).to(next(model.parameters()).dtype)
        model.zero_grad()
        (scale * (model(x) - x[:, :1]).square().mean()).backward()
        for optimizer in optimizers:
            optimizer.step()
        after()


@pytest.mark.parametrize("part", [slice(None), slice(3, None)], ids=["all", "head only"])
def test_a_head_that_is_replaced_after_the_optimizer(solo, audit, part):
    net = network()
    optimizer = torch.optim.Adam(net[part].parameters())  # built
    net[3] = nn.Linear(16, 3)
    train(audit(net), optimizer)
    finding = solo.only_finding()
    assert (finding.kind, finding.step, finding.cause.tensor) == ("stuck_parameter", 0, "3.weight")
    assert finding.evidence.parameters == ["3.weight", "3.bias"]
    assert "replaced" in finding.summary
    assert source_of(finding.cause.site).endswith("# built")


def test_a_head_that_is_replaced_late_is_found_at_once(alone):
    net = network()
    optimizer = torch.optim.Adam(net.parameters())
    train(net, optimizer, steps=70)
    net[3] = nn.Linear(16, 3)
    train(net, optimizer)
    finding = alone.only_finding()
    assert (finding.kind, finding.step, finding.cause.tensor) == ("stuck_parameter", 70, "3.weight")


def test_an_optimizer_that_is_older_than_the_agent(solo):
    net = network()
    optimizer = torch.optim.Adam(net.parameters())
    net[3] = nn.Linear(16, 3)
    train(solo.wrap(net), optimizer)
    assert solo.only_finding().cause.tensor == "3.weight"


@pytest.mark.parametrize("how", ["copied", "cast", "another model"])
def test_an_optimizer_with_none_of_the_model(solo, audit, how):
    net, other = network(), network()
    optimizer = torch.optim.SGD((other if how == "another model" else net).parameters(), lr=0.1)
    if how == "cast":
        net.load_state_dict({k: v.double() for k, v in net.state_dict().items()}, assign=True)
    train(audit(copy.deepcopy(net) if how == "copied" else net), optimizer)
    finding = solo.only_finding()
    assert (finding.cause.tensor, finding.evidence.parameter_count) == ("0.weight", 6)
    assert how in finding.summary


def test_two_optimizers_for_one_of_two_models(solo, audit):
    first, second = network(), nn.Linear(1, 1)
    optimizers = [torch.optim.SGD(first.parameters(), lr=0.01) for _ in range(2)]
    train(nn.Sequential(audit(first), audit(second)), *optimizers)
    assert "has an optimizer already" in solo.only_finding().summary


@pytest.mark.parametrize("steps", [40, 140])
def test_updates_that_round_to_nothing(solo, audit, steps):
    net = network().bfloat16()
    train(audit(net), torch.optim.AdamW(net.parameters(), lr=1e-3), steps=steps)
    finding = solo.only_finding()
    assert (finding.cause.tensor, "bfloat16" in finding.summary) == ("1.weight", True)


def test_ignore_silences_a_parameter(solo, audit):
    net = network()
    optimizer = torch.optim.Adam(net.parameters())
    net[3] = nn.Linear(16, 3)
    train(audit(net, ignore="stuck_parameter:3.weight"), optimizer)
    assert solo.only_finding().evidence.parameters == ["3.bias"]


def test_a_probe_whose_backbone_is_built_last_is_fine(solo, audit):
    head, spare = nn.Linear(1, 1), nn.Linear(16, 1)
    optimizer = torch.optim.Adam([*head.parameters(), *spare.parameters()])
    train(audit(nn.Sequential(network(), head)), optimizer)
    assert solo.findings() == []


def test_a_new_layer_that_is_updated_by_hand_is_fine(solo, audit):
    net = network()
    optimizer = torch.optim.Adam(net.parameters())
    net[3] = head = nn.Linear(16, 1, bias=False)
    train(audit(net), optimizer, after=lambda: head.weight.data.sub_(0.01 * head.weight.grad))
    assert solo.findings() == []


@pytest.mark.parametrize("why", ["rate 0", "warm-up", "stepped warm-up", "zero gradient", "decay"])
def test_16_bits_that_need_not_move_are_fine(solo, audit, why):
    net = network().bfloat16()
    optimizer = torch.optim.Adam(net.parameters(), lr=0.02)
    factor = {
        "rate 0": lambda step: 0,
        "warm-up": lambda step: step / 1e5,
        "stepped warm-up": lambda step: 0.01,
        "decay": lambda step: 1 if step < 4 else 1e-4,
    }.get(why, lambda step: 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    train(audit(net), optimizer, steps=40, after=schedule.step, scale=why != "zero gradient")
    idle = why in ("rate 0", "zero gradient")
    assert [each.kind for each in solo.findings()] == ["not_learning"] * idle


def test_master_weights_are_fine(solo, audit):
    net = network().bfloat16()
    masters = [nn.Parameter(each.detach().float()) for each in net.parameters()]
    model, optimizer = audit(net), torch.optim.Adam(masters, lr=1e-5)

    def update():
        for master, each in zip(masters, net.parameters(), strict=True):
            master.grad = each.grad.float()
        optimizer.step()
        for master, each in zip(masters, net.parameters(), strict=True):
            each.data.copy_(master)

    train(model, steps=40, after=update)
    assert solo.findings() == []


@pytest.mark.parametrize("handed_over", [False, True])
def test_a_layer_that_is_unfrozen_after_the_optimizer_was_built(alone, handed_over):
    net = network()
    net[0].requires_grad_(False)
    optimizer = torch.optim.Adam(each for each in net.parameters() if each.requires_grad)
    train(net, optimizer)
    net.requires_grad_(True)
    if handed_over:
        optimizer.add_param_group({"params": net[0].parameters()})
    train(net, optimizer, steps=20)
    found = [(each.cause.tensor, "unfrozen" in each.summary) for each in alone.findings()]
    assert found == ([] if handed_over else [("0.weight", True)])


def test_rounding_is_judged_after_a_warm_up_whose_peak_no_look_has_seen(alone):
    net = network().bfloat16()
    optimizer = torch.optim.Adam(net.parameters(), lr=2e-4)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 40, 1.25 - n / 160))
    train(net, optimizer, steps=130, after=schedule.step)
    assert "1.weight" in alone.only_finding().evidence.parameters


def test_a_bias_that_a_normalisation_cancels_and_a_clamped_weight_are_fine(alone):
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16, affine=False), nn.Linear(16, 1))
    net.bfloat16()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    train(net, optimizer, steps=40, after=lambda: net[2].bias.data.fill_(2))
    assert alone.findings() == []


def test_a_critics_optimizer_that_holds_the_generator_is_one_fault(alone):
    alone.set_options(deep_every=1000)
    generator, critic = nn.Linear(8, 8), network()
    make, judge = (torch.optim.Adam(generator.parameters()) for _ in range(2))
    for _ in range(12):
        for optimizer, cut in ((judge, torch.detach), (make, torch.clone)):
            optimizer.zero_grad()
            critic(cut(generator(torch.randn(16, 8)))).square().mean().backward()
            optimizer.step()
    assert "another model" in alone.only_finding().summary
