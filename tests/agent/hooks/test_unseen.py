"""The script sees nothing of the agent: not in its warnings, its modes or its tensor subclasses."""

import warnings

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from agent.findings import Around, batch, train


def test_a_warning_names_the_line_that_it_would_without_the_agent(either):
    def loss(out, x):
        first = F.mse_loss(out[:, :1], x[:, 0])
        second = F.mse_loss(out[:, :1], x[:, 0])
        return (
            first
            + second
            + torch.tensor(x).sum()
            + F.softmax(out).sum()
            + x[:1, 0].std().nan_to_num()
        )

    def run(wrap):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            train(wrap(Around()), loss)
        return {(each.filename, each.lineno, str(each.message)[:20]) for each in caught}

    plain = run(either.unaudited)
    assert len(plain) >= 4
    assert run(lambda net: either.wrap(net, deep_every=1)) == plain


def test_a_subclass_runs_no_code_that_the_script_does_not_call(either):
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs or {})

    def run(wrap):
        calls.clear()
        train(wrap(Around()), batches=lambda step: batch(step).as_subclass(Logged) * 2)
        return list(calls)

    calls = []
    plain = run(either.unaudited)
    assert run(lambda net: either.wrap(net, deep_every=1)) == plain


def test_a_dispatch_mode_sees_no_copy_or_scan_of_the_agents(either):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    def run(wrap):
        model = wrap(Around())
        calls.clear()
        with Recording():
            train(model)
        return set(calls)

    calls = set()
    plain = run(either.unaudited)
    # DDP scales in the same pass as it copies, and a communication hook cannot.
    assert run(lambda net: either.wrap(net, deep_every=1)) - {"mul_"} <= plain
