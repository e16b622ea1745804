"""A replay works on copies. A run with a spike, and so with replays, ends as it does plain."""

import dataclasses
import itertools
import logging
import os
import random
import signal
import sys
import threading
import types
from random import random as draw

import numpy as np
import pytest
import torch
from torch import nn

from agent.findings import Around, batch, source_of, train
from gradaudit.hooks.route import ROUTE

SPIKE = 30
CALLS = 0
SEEN = []
settings = types.ModuleType("settings")
settings.__file__ = __file__


def spiking(step):
    x = batch(step, zero_at=-1)
    x[3] *= 1e4 if step == SPIKE else 1
    return x


def run(wrap, net, **options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-30)
    train(wrap(net), steps=SPIKE + 2, batches=spiking, optimizer=optimizer, **options)


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int = 0


class Counting(nn.Linear):
    """It counts its calls in every way that a script might."""

    of_the_class = 0

    def __init__(self):
        super().__init__(4, 4)
        self.array, self.slotted, self.iterator = np.zeros(1), Slotted(), itertools.count()
        self.large, self.rng = torch.zeros(1 << 17), np.random.default_rng(0)
        self.far = types.SimpleNamespace(calls=[])
        for _ in range(6):
            self.far = types.SimpleNamespace(inner=self.far)
        self.hooked = hooked = []
        self.register_forward_hook(lambda *_: hooked.append(1))
        self.weight.register_hook(lambda _: hooked.append(2))

    def forward(self, x):
        global CALLS
        CALLS += 1
        type(self).of_the_class += 1
        settings.calls += 1
        self.array += 1
        self.large += 1
        self.slotted.calls += 1
        self.bias.data += 1e-3
        self.far.inner.inner.inner.inner.inner.inner.calls.append(next(self.iterator))
        SEEN.append((random.random(), draw(), np.random.rand(), self.rng.random()))
        return super().forward(nn.functional.dropout(x, 0.01)) + torch.rand(4) / 100

    def counts(self):
        far = self.far.inner.inner.inner.inner.inner.inner.calls
        numbers = CALLS, self.of_the_class, settings.calls, self.array[0], self.slotted.calls
        tensors = self.large[0].item(), self.bias.tolist(), torch.rand(()).item()
        return *numbers, *tensors, far, self.hooked, SEEN.copy()


def test_every_counter_advances_once_for_each_step(either):
    def counts(wrap):
        global CALLS
        CALLS = Counting.of_the_class = settings.calls = 0
        SEEN.clear(), torch.manual_seed(0)
        run(wrap, net := Counting())
        return net.counts()

    audited = counts(either.wrap)
    assert either.only_finding().cause.phase == "input"
    assert audited == counts(either.unaudited)


def test_an_argument_is_a_copy_too(alone):
    class Cache:
        keys = ()

    class Caching(nn.Linear):
        def forward(self, x, cache):
            cache.keys += (len(x),)
            return super().forward(x)

    net, cache = Caching(4, 4), Cache()
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-30)
    train(lambda x: net(x, cache), steps=SPIKE + 2, batches=spiking, optimizer=optimizer)
    assert (len(cache.keys), alone.only_finding().cause.phase) == (SPIKE + 2, "input")


def test_nothing_is_printed_logged_or_saved_twice(either, tmp_path, capsys, caplog):
    def middle(h, x):
        print("forward", file=opened), print("forward")
        logging.getLogger("script").warning("forward")
        with open(tmp_path / "appended", "a") as file:
            file.write("forward\n")
        torch.save(x, tmp_path / f"saved{len(list(tmp_path.glob('saved*')))}")
        return h

    with open(tmp_path / "opened", "w") as opened:
        run(either.wrap, Around(middle))
    assert either.only_finding().cause.phase == "input"
    texts = [(tmp_path / name).read_text() for name in ("opened", "appended")]
    counts = [each.count("forward\n") for each in (*texts, capsys.readouterr().out, caplog.text)]
    assert [*counts, len(list(tmp_path.glob("saved*")))] == [SPIKE + 2] * 5


def test_a_warning_goes_without_a_replay_that_would_use_a_generator(either):
    def numbers():
        yield from itertools.count()

    stream = numbers()
    run(either.wrap, Around(lambda h, x: h + 0 * next(stream)))
    notes = " ".join(either.only_finding().evidence.notes)
    assert (next(stream), "generator, which cannot be copied" in notes) == (SPIKE + 2, True)


def test_an_error_is_replayed_even_so(either):
    stream = (each for each in itertools.count())

    def middle(h, x):
        return (h * x + 0 * next(stream)).square().sqrt()  # fault

    train(either.wrap(Around(middle)))
    assert "# fault" in source_of(either.only_finding().cause.site)


def in_each_replay(action):
    """Return a layer that has `action` run in another thread, and waits for it."""
    results = []
    sys.modules["meanwhile"] = library = types.ModuleType("meanwhile")

    def meanwhile():
        thread = threading.Thread(target=lambda: results.append(action()))
        thread.start(), thread.join()

    library.run = meanwhile

    def middle(h, x):
        if ROUTE.receiver.replaying:
            sys.modules["meanwhile"].run()
        return nn.functional.dropout(h, 0.01) + random.random() / 100 + np.random.rand() / 100

    return middle, results


def test_another_thread_notices_nothing(either, capsys):
    other = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([other], lr=1)

    def action():
        net.pool.append(1), print("meanwhile")
        optimizer.zero_grad(), (-other).backward(), optimizer.step()
        return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()

    middle, draws = in_each_replay(action)
    (net := Around(middle)).pool = []
    run(either.wrap, net)
    assert len(draws) > 1
    assert [len(set(each)) for each in zip(*draws, strict=True)] == [len(draws)] * 3
    printed = capsys.readouterr().out.count("meanwhile")
    assert len(net.pool) == other.item() == printed == len(draws)


def test_a_signals_handler_runs_after_the_replay_and_its_flag_stays(either, capsys):
    def preempted(number, frame):
        net.preempted = True
        print("saving")

    middle, sent = in_each_replay(lambda: os.kill(os.getpid(), signal.SIGUSR1))
    (net := Around(middle)).preempted = False
    before = signal.signal(signal.SIGUSR1, preempted)
    try:
        run(either.wrap, net)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert sent and net.preempted and "saving" in capsys.readouterr().out


class IntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.main_grad = weight.main_grad
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        ctx.main_grad.numpy()[:] += 1  # As a kernel does, past any dispatch mode.
        return gradient, gradient.sum(0)


def test_a_kernel_adds_to_main_grad_once_for_each_step(either):
    net = Around(lambda h, x: IntoMainGrad.apply(h, net.scale))
    net.scale = nn.Parameter(torch.ones(4))
    net.scale.main_grad = torch.zeros(1 << 17)
    run(either.wrap, net)
    assert either.only_finding().cause.phase == "input"
    assert net.scale.main_grad[0] == SPIKE + 2


@pytest.mark.parametrize("growth_interval", [2, 1000])
def test_a_routine_overflow_is_not_replayed(either, monkeypatch, growth_interval):
    monkeypatch.setattr("gradaudit.diagnose.replay.rerun.Replay.run", lambda *_: pytest.fail("ran"))
    model = either.wrap(Around())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-30)
    scaler = torch.amp.GradScaler("cpu", 2.0**24, growth_interval=growth_interval)
    for _ in range(20):
        with torch.autocast("cpu", torch.half):
            loss = (model(batch(0)).float() - 3).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
    (finding,) = either.findings()
    assert (finding.kind, finding.count > 5) == ("scaler_overflow", True)


def test_a_sharded_class_of_the_scripts_is_copied_too(solo):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    seen = []

    class Net(Around):
        def forward(self, x):
            seen.append(1)
            return super().forward(x)

    model = fully_shard(Net(), mesh=init_device_mesh("cpu", (1,)))
    train(solo.attach(model), batches=spiking, steps=SPIKE + 2)
    assert (solo.only_finding().cause.phase, len(seen)) == ("input", SPIKE + 2)
