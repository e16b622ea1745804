"""Training in one process, where no wrapper says what the model is."""

import copy
import gc
import json
import math
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradaudit
from agent.findings import Around, batch, source_of, train
from cli import harness
from cli.harness import ROOT, environment
from gradaudit.startup import patches
from gradaudit.startup.attachment import ATTACHMENT


def divide(h, x):
    return h * x / x.sum(1, keepdim=True)  # fault


def names_the_division(finding, module="", step=2):
    assert (finding.kind, finding.step, finding.verdict) == ("nonfinite", step, "reproduced"), (
        finding
    )
    assert (finding.cause.op, "# fault" in source_of(finding.cause.site)) == ("div", True)
    assert (finding.cause.module if finding.cause.HasField("module") else None) == module


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# Each way to train returns its weights. `data(step)` may hold a row of zeros.
def one_module(data):
    train(net := Around(divide), batches=data)
    return list(net.parameters())


def two_modules_by_forward(data):
    encoder, decoder = Around(divide), nn.Linear(4, 4)
    optimizer = torch.optim.Adam(weights := [*encoder.parameters(), *decoder.parameters()])
    for step in range(4):
        descend(optimizer, decoder.forward(encoder.forward(data(step))).square().mean())
    return weights


def parts_of_a_container(data):
    net = nn.ModuleDict({"encoder": Around(divide), "decoder": nn.Linear(4, 4)})
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(4):
        descend(optimizer, net["decoder"](net["encoder"](data(step))).square().mean())
    return list(net.parameters())


def bare_tensors(data):
    weight = torch.randn(4, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for step in range(4):
        x = data(step)
        descend(optimizer, divide(x @ weight, x).square().mean())
    return [weight]


def no_optimizer(data):
    net = Around(divide)
    for step in range(4):
        net.zero_grad()
        net(data(step)).square().mean().backward()
        with torch.no_grad():
            for each in net.parameters():
                each -= 0.01 * each.grad
    return list(net.parameters())


def bare_tensors_and_no_optimizer(data):
    weight = torch.randn(4, 4, requires_grad=True)
    for step in range(4):
        x = data(step)
        divide(x @ weight, x).square().mean().backward()
        weight.data -= 0.01 * weight.grad
        weight.grad.zero_()
    return [weight]


def two_optimizers(data):
    generator, critic = Around(divide), Around()
    for_critic, for_generator = (torch.optim.Adam(e.parameters()) for e in (critic, generator))
    for step in range(4):
        descend(for_critic, critic(generator(batch(9)).detach()).mean())
        descend(for_generator, -critic(generator(data(step))).mean())
    return [*generator.parameters(), *critic.parameters()]


def an_optimizer_for_each_parameter(data):
    net = nn.Sequential(Around(divide), Around(), Around())
    optimizers = [torch.optim.Adam([each]) for each in net.parameters()]
    for step in range(4):
        net.zero_grad()
        net(data(step)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    return list(net.parameters())


def accumulation(data):
    optimizer = torch.optim.Adam((net := Around(divide)).parameters())
    for step in range(4):
        optimizer.zero_grad()
        for x in (batch(9), data(step), batch(8)):
            net(x).square().mean().backward()
        optimizer.step()
    return list(net.parameters())


def closure(data):
    optimizer = torch.optim.LBFGS((net := Around(divide)).parameters(), lr=0.01, max_iter=3)
    for step in range(4):

        def loss(x=data(step)):  # noqa: B008
            optimizer.zero_grad()
            (value := net(x).square().mean()).backward()
            return value

        optimizer.step(loss)
    return list(net.parameters())


def data_parallel(data):
    train(net := nn.DataParallel(Around(divide)), batches=data)
    return list(net.parameters())


def lazy_layers(data):
    train(
        net := nn.Sequential(Around(divide), nn.LazyLinear(4), nn.LazyBatchNorm1d()), batches=data
    )
    return list(net.parameters())


def scripted(data):
    net = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    train(net, lambda out, x: divide(out, x).mean(), batches=data)
    return list(net.parameters())


def a_new_optimizer_midway(data):
    train(net := Around(divide), steps=1, batches=data)
    train(net, steps=3, batches=lambda step: data(step + 1))
    return list(net.parameters())


def in_another_thread(data):
    optimizer = torch.optim.Adam((net := Around(divide)).parameters())
    thread = threading.Thread(target=lambda: train(net, batches=data, optimizer=optimizer))
    thread.start()
    thread.join()
    return list(net.parameters())


WAYS = {
    one_module: "",
    two_modules_by_forward: "",
    parts_of_a_container: "encoder",
    bare_tensors: None,
    no_optimizer: "",
    bare_tensors_and_no_optimizer: None,
    two_optimizers: "",
    an_optimizer_for_each_parameter: "0",
    accumulation: "",
    closure: "",
    data_parallel: "",
    lazy_layers: "0",
    scripted: None,
    a_new_optimizer_midway: "",
    in_another_thread: "",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_is_named(alone, way):
    way(batch)
    names_the_division(alone.only_finding(), WAYS[way])


@pytest.mark.parametrize("deep_every", [0, 1])
@pytest.mark.parametrize("way", WAYS)
def test_healthy_training_is_bit_identical_and_silent(alone, way, deep_every):
    def weights():
        torch.manual_seed(0)
        return [each.tolist() for each in way(lambda step: batch(step, zero_at=-1))]

    patches.uninstall()
    plain = weights()
    alone.wrap(None, deep_every=deep_every)
    assert weights() == plain
    assert ATTACHMENT.agent.link.opened is not None, "nothing was audited"
    assert alone.findings() == []


@pytest.mark.parametrize("way", [one_module, bare_tensors, two_optimizers, accumulation])
def test_skip_keeps_the_weights_finite(alone, way):
    alone.set_options(on_nonfinite="skip")
    assert all(each.isfinite().all() for each in way(batch))
    finding = alone.only_finding()
    assert (finding.count, finding.evidence.weights_poisoned) == (1, False)


def test_stop_ends_the_job_before_the_update(alone):
    net = alone.wrap(Around(divide), on_nonfinite="stop")
    with pytest.raises(gradaudit.TrainingStopped, match="in step 2"):
        train(net)
    assert all(each.isfinite().all() for each in net.parameters())


def test_steps_that_a_scaler_leaves_out_count(alone):
    net, scaler = Around(divide), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(16):
        with torch.autocast("cpu", torch.float16):
            loss = net(batch(step, zero_at=14)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    overflows, fault = alone.findings()
    assert (overflows.kind, overflows.severity, overflows.count > 3) == (
        "scaler_overflow",
        "info",
        True,
    )
    names_the_division(fault, step=14)
    assert fault.global_step == 14


def test_gradients_that_the_script_sets_itself_are_measured(alone):
    optimizer = torch.optim.SGD((net := Around(divide)).parameters(), lr=0.01)
    for step in range(4):
        gradients = torch.autograd.grad(net(batch(step)).sum(), list(net.parameters()))
        for parameter, gradient in zip(net.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    finding = alone.only_finding()
    assert (finding.step, finding.cause.op) == (2, "div")
    assert finding.evidence.parameters[0] == "first.weight"


def test_an_optimizer_that_steps_inside_backward_is_no_all_clear(alone):
    net = Around(divide)
    optimizers = {each: torch.optim.SGD([each], lr=0.01) for each in net.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for step in range(4):
        net(batch(step)).sum().backward()
    finding = alone.only_finding()
    assert (finding.step, finding.verdict) == (2, "inconclusive")
    assert "inside backward" in finding.evidence.notes[0]


def test_a_layer_in_a_plain_list_is_in_no_optimizer(alone):
    net = alone.wrap(Around(lambda h, x: net.extra[0](h)), deep_every=1000)
    net.extra = [nn.Linear(4, 4)]  # built
    train(net)
    finding = alone.only_finding()
    assert (finding.kind, "no optimizer" in finding.summary) == ("unregistered_parameter", True)
    assert "# built" in source_of(finding.cause.site)


def test_a_ddp_model_gets_no_second_audit(alone, group_of_one):
    optimizer = torch.optim.Adam((net := Around(divide)).parameters())
    net(batch(0))
    train(wrapped := DistributedDataParallel(net), optimizer=optimizer)
    assert ATTACHMENT.agent.models.wrapped_in(wrapped)
    assert [model.key.partition("-")[0] for model in ATTACHMENT.agent.models] == ["world"]
    names_the_division(alone.only_finding())


def test_one_of_several_ranks_is_not_taken_for_a_world_of_one(alone, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    one_module(batch)
    assert ATTACHMENT.agent is None


def test_the_weights_are_freed_with_the_optimizer(alone):
    optimizer = train(net := Around())
    weight = weakref.ref(net.first.weight)
    del net, optimizer
    gc.collect()
    assert weight() is None


def test_a_module_that_only_ran_forward_is_freed_for_the_next(alone):
    (net := Around())(batch(0))
    weight = weakref.ref(net.first.weight)
    del net
    Around()
    gc.collect()
    assert weight() is None


def test_an_optimizer_for_each_sample_is_one_model_to_the_auditor(alone):
    for sample in range(40):
        offset = torch.zeros(4, requires_grad=True)
        optimizer = torch.optim.Adam([offset])
        descend(optimizer, (batch(sample) + offset).square().sum())
    assert len(ATTACHMENT.agent.link.opened._models) <= 2
    assert alone.findings() == []


def test_a_copied_optimizer_is_followed(alone):
    net = Around(divide)
    net, optimizer = copy.deepcopy((net, torch.optim.Adam(net.parameters())))
    train(net, optimizer=optimizer)
    names_the_division(alone.only_finding())


def test_a_notebooks_cell_prints_the_explanation_each_time_it_is_run(solo, caplog):
    def cell(net):
        gradaudit.attach(net, dir=solo.folder)
        train(net)

    cell(net := Around(divide))
    net.load_state_dict(Around().state_dict())
    cell(net)
    cell(Around(divide))
    assert caplog.text.count("nonfinite in step 2: division of 0 by 0") == 3
    assert caplog.text.count("return h * x / x.sum(1, keepdim=True)") == 3
    assert "rank" not in caplog.text


def test_attach_keeps_its_options_after_the_last_close(solo):
    gradaudit.attach(Around(), dir=solo.folder, on_nonfinite="skip").close()
    with gradaudit.attach(net := Around(divide)):
        train(net)
    assert all(math.isfinite(each.sum().item()) for each in net.parameters())
    assert solo.only_finding().evidence.action == "skip"


def test_a_process_that_never_trains_loads_and_starts_nothing(tmp_path):
    code = """
import sys, threading, torch
from gradaudit.startup import patches
from gradaudit.hooks.route import ROUTE
patches.install(automatic=True)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).eval()
for _ in range(10):
    model(torch.ones(2))
loaded = {"grpc", "google.protobuf", "gradaudit.loop.agent"} & sys.modules.keys()
print(loaded, threading.active_count(), torch._C._len_torch_function_stack(), ROUTE.modules)
"""
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert result.stdout == "set() 1 0 False\n", result.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_first_example_runs_with_no_arguments_for_torchrun(tmp_path):
    example = ROOT / "examples" / "one_device.py"
    result = harness.gradaudit(tmp_path, "run", "--report", "report.json", example)
    assert (result.returncode, result.stdout.count("loss")) == (0, 15), result.stderr
    (incident,) = json.loads((tmp_path / "report.json").read_text())
    assert (incident["step"], incident["global_step"], incident["origin_ranks"]) == (12, 12, [0])
    assert "torch.sqrt" in example.read_text().splitlines()[incident["cause"]["site"]["line"] - 1]
    assert harness.gradaudit(tmp_path, "replay", incident["id"]).returncode == 0


@pytest.mark.parametrize("faulty", [False, True])
def test_a_nan_in_a_second_thread_that_trains_is_declared(alone, caplog, faulty):
    optimizer = train(net := Around(), steps=2)
    other = threading.Thread(target=train, args=[Around(divide) if faulty else Around()])
    other.start(), other.join()
    train(net, steps=2, optimizer=optimizer)
    assert (alone.findings(), "has left NaN in weights" in caplog.text) == ([], faulty)
