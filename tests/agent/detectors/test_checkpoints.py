"""The checkpoint to go back to, and the layer whose weights left their trend before a fault."""

import os
import shutil
import threading

import pytest
import torch
from torch import nn


def network():
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(3))
    return nn.Sequential(*blocks)


def train(running, after_step, fault_at=5, steps=8, **options):
    net = network()
    model = running.wrap(net, capsule_mb=0, ignore="gradient_spike", **options)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(steps):
        x = torch.randn(8, 4) * (torch.nan if step == fault_at else 1)
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
        after_step(step + 1, net, optimizer)
    return running.only_finding()


def renamed(net, path):
    torch.save({"model": net.state_dict()}, path.with_name("partial"))
    os.replace(path.with_name("partial"), path)
    return path


def in_a_renamed_folder(net, path):
    safetensors = pytest.importorskip("safetensors.torch")
    path.with_name("partial").mkdir()
    safetensors.save_file(net.state_dict(), path.with_name("partial") / "model.safetensors")
    path.with_name("partial").rename(path)
    return path / "model.safetensors"


def through_an_open_file(net, path):
    with path.open("wb") as file:
        torch.save(net, file)
    return path


def distributed(net, path, state=None):
    from torch.distributed import checkpoint

    checkpoint.save(state or {"model": net.state_dict()}, checkpoint_id=path, no_dist=True)
    return path


class Application:
    def __init__(self, net):
        self.net = net

    def state_dict(self):
        return {"model": self.net.state_dict()}

    def load_state_dict(self, state):
        self.net.load_state_dict(state["model"])


def through_a_stateful_object(net, path):
    return distributed(net, path, {"app": Application(net)})


def moved_far(net, path):
    (scratch := path.parent / "a" / "b" / "c").mkdir(parents=True, exist_ok=True)
    torch.save(net.state_dict(), scratch / "partial")
    return shutil.move(scratch / "partial", path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "save",
    [
        renamed,
        in_a_renamed_folder,
        through_an_open_file,
        distributed,
        through_a_stateful_object,
        moved_far,
    ],
)
def test_the_newest_checkpoint_from_before_the_fault_is_named(alone, tmp_path, save):
    paths = {}

    def after_step(done, net, optimizer):
        if done % 2 == 0:
            paths[done] = str(save(net, tmp_path / f"step-{done}"))
        torch.save(optimizer.state_dict(), tmp_path / f"optimizer-{done}")

    finding = train(alone, after_step)
    assert (finding.checkpoint.path, finding.checkpoint.step) == (paths[4], 4)
    assert [each.path for each in finding.later_checkpoints] == [paths[6], paths[8]]


def test_a_checkpoint_that_is_later_overwritten_or_removed_is_not_named(either, tmp_path):
    def after_step(done, net, optimizer):
        (tmp_path / "kept").mkdir(exist_ok=True)
        name = {1: "first", 3: "kept/rotated"}.get(done, "last")
        torch.save(net.state_dict(), tmp_path / name)
        if done == 7:
            shutil.rmtree(tmp_path / "kept")

    assert train(either, after_step).checkpoint.path == str(tmp_path / "first")


@pytest.mark.parametrize("copy", ["copyfile", "copy2"])
def test_a_copy_is_named_once_its_original_is_overwritten(alone, tmp_path, copy):
    def after_step(done, net, optimizer):
        torch.save(net.state_dict(), tmp_path / "last")
        if done == 3:
            getattr(shutil, copy)(tmp_path / "last", tmp_path / "best")

    checkpoint = train(alone, after_step).checkpoint
    assert (checkpoint.path, checkpoint.step) == (str(tmp_path / "best"), 3)


def test_the_models_own_weights_come_before_others_of_the_same_names(alone, tmp_path):
    def after_step(done, net, optimizer):
        torch.save(net.state_dict(), tmp_path / f"model-{done}")
        torch.save(network().state_dict(), tmp_path / f"teacher-{done}")

    assert train(alone, after_step).checkpoint.path == str(tmp_path / "model-5")


@pytest.mark.parametrize(
    ("growing", "module"), [("1", "1"), ("1.0", "1.0"), ("", None), (None,) * 2]
)
def test_an_onset_is_the_layer_that_grew_alone(alone, tmp_path, growing, module):
    def after_step(done, net, optimizer):
        if done > 60 and growing is not None:
            for each in net.get_submodule(growing).parameters():
                each.data *= 1.05
        if done in (50, 100):
            torch.save(net.state_dict(), tmp_path / f"step-{done}")

    finding = train(alone, after_step, fault_at=110, steps=111)
    assert finding.checkpoint.step == 100
    assert finding.HasField("onset") == (module is not None)
    if module:
        onset = finding.onset
        assert (onset.module, onset.step, onset.checkpoint.step) == (module, 64, 50)


@pytest.mark.parametrize(
    ("growth", "steps"),
    [(lambda done: 2e-5 * max(0, done - 30) ** 2, range(40, 70)), (lambda _: 0.03, range(10))],
    ids=["gathers pace", "from the start"],
)
def test_a_gradual_onset_comes_before_a_larger_one_that_follows(alone, growth, steps):
    def after_step(done, net, optimizer):
        net[1][0].weight.data *= 1 + growth(done)
        net[2][1].weight.data *= 2 if done > 80 else 1

    onset = train(alone, after_step, fault_at=110, steps=111).onset
    assert onset.module == "1.0" and onset.step in steps


def test_weights_that_shrink_are_an_onset(alone):
    def after_step(done, net, optimizer):
        net[1][2].weight.data *= 0.95 if done > 60 else 1

    onset = train(alone, after_step, fault_at=110, steps=111).onset
    assert (onset.module, onset.step, onset.measure) == ("1.2", 64, "weight_norm")


@pytest.mark.parametrize("faster", ["1", ""])
def test_a_rate_that_is_raised_for_one_block_alone_is_an_onset(alone, faster):
    def after_step(done, net, optimizer):
        if done == 1:
            optimizer.param_groups[0].update(lr=1e-5, params=[])
            for block in net:
                optimizer.add_param_group({"params": block.parameters(), "lr": 1e-5})
        if done == 61:
            for group in optimizer.param_groups[2:3] if faster else optimizer.param_groups:
                group["lr"] = 1e-3

    onset = train(alone, after_step, fault_at=110, steps=111).onset
    expected = ("1", 64, "update_ratio") if faster else ("", 0, "")
    assert (onset.module, onset.step, onset.measure) == expected


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_that_is_written_in_the_background_has_the_step_of_its_start(alone, tmp_path):
    from torch.distributed import checkpoint

    may_write, futures = threading.Event(), []

    class Slow(checkpoint.FileSystemWriter):
        def write_data(self, *args):
            may_write.wait()
            return super().write_data(*args)

    def after_step(done, net, _optimizer):
        if done == 2:
            writer = Slow(tmp_path / "early")
            futures.append(
                checkpoint.async_save(net.state_dict(), storage_writer=writer, no_dist=True)
            )
        if done == 8:
            futures[0].add_done_callback(lambda _: written.set())
            may_write.set(), written.wait()

    written = threading.Event()
    finding = train(alone, after_step)
    assert (finding.checkpoint.step, list(finding.later_checkpoints)) == (2, [])


def test_a_checkpoint_after_a_last_update_by_hand_is_listed_as_bad(alone, tmp_path):
    net = network()
    for step in range(3):
        net.zero_grad()
        (net(torch.randn(8, 4)).square().mean() / (2 - step)).backward()
        for each in net.parameters():
            each.data -= each.grad / 100
    torch.save(net.state_dict(), tmp_path / "last")
    finding = alone.only_finding()
    assert [each.path for each in finding.later_checkpoints] == [str(tmp_path / "last")]
    assert (finding.HasField("checkpoint"), finding.evidence.weights_poisoned) == (False, True)
