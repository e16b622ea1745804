"""What a replay proves when it stays finite. `not_reproduced` accuses a host, so it comes last."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.deadline import Deadline
from gradaudit.diagnose.origins.step import Step
from gradaudit.diagnose.replay.rerun import Replay
from gradaudit.diagnose.replay.tracer import Tracer
from gradaudit.hooks.captures import CAPTURES
from gradaudit.record.buffers import ALWAYS_COPIED
from gradaudit.record.entries import CALL, MODEL
from gradaudit.tensors import nested
from gradaudit.torch_internals.compiler import has_compiled
from gradaudit.torch_internals.tensors import hooks_after_accumulation

# The same kernels on the same values agree far more closely than this.
_TOLERANCE = 1e-5


class Verdict(NamedTuple):
    verdict: str
    parameters: list[str]
    notes: list[str]


def judge_finite_replay(step: Step, deadline: Deadline, replay: Replay, tracer: Tracer) -> Verdict:
    doubts = [*step.doubts, *_doubts_about(step, replay, tracer)]
    if limit_passed(step) and not doubts:
        doubts.append("it lacks a part of the step")
    if CAPTURES.any_so_far and has_compiled():
        doubts.append(
            "compiled code with CUDA graphs cannot run again without overwriting its results"
        )
    if doubts:
        return _inconclusive(doubts)
    # This time with no tracer, so that the kernels are the step's own.
    bad: list[str] = []
    agreements: list[bool | None] = []
    again = step.replay(deadline, None)
    again.watch_gradients(step.model, lambda name, _gradient: bad.append(name))
    again.on_result = lambda live, replayed: agreements.append(_agree(live, replayed))
    again.run()
    if again.failure:
        return _inconclusive([f"a second replay stopped: {again.failure}"])
    if bad and has_compiled():
        return Verdict("compiled_only", bad, [])
    if bad:
        return _inconclusive(["it recurs when no tracer watches"])
    losses = [pair for pair in step.losses(again) if math.isfinite(pair[0])]
    if not all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in losses):
        return _inconclusive(["its loss differs from the step's"])
    if not losses and False in agreements:
        return _inconclusive(["the model's result differs from the step's where that was finite"])
    if not losses and True not in agreements:
        return _inconclusive(["the step left no finite value to show that the replay matches it"])
    return Verdict("not_reproduced", [], [])


def limit_passed(step: Step) -> str:
    calls = (entry for entry in step.entries if entry.kind in (MODEL, CALL))
    limits = (nested.limit_passed((entry.args, entry.kwargs)) for entry in calls)
    return step.limit_passed or next(filter(None, limits), "")


def _doubts_about(step: Step, replay: Replay, tracer: Tracer) -> list[str]:
    doubts = list(replay.doubts)
    if tracer.met_collective:
        doubts.append("the step has a collective, through which the value may have come")
    if tracer.used_own_generator:
        doubts.append("the model draws from a generator of its own")
    if tracer.wrote_outside:
        doubts.append(
            "the step writes into tensors that are not on record, such as a buffer of more than"
            f" {ALWAYS_COPIED:,} elements"
        )
    if any(each.has_history for each in step.external_tensors):
        doubts.append("part of the graph was built outside the recorded step")
    if hook := _scripts_hook(step):
        doubts.append(f"it leaves out {hook}, which may change a gradient once that is accumulated")
    if missed := [name for name in step.bad_parameters if name not in replay.reached]:
        doubts.append(f"it gave {missed[0]} no gradient at all")
    return doubts


def _scripts_hook(step: Step) -> str:
    """Such a hook may step an optimizer or talk to peers, so no replay runs it."""
    for parameter in step.model.network.parameters.values():
        for hook in hooks_after_accumulation(parameter):
            code = getattr(getattr(hook, "func", hook), "__code__", None)
            if code is None:
                return "a hook"
            if sites.owner_of(code.co_filename) != "hidden":
                line = sites.Line(code.co_filename, code.co_firstlineno, code.co_name, False)
                return f"the hook at {sites.short(line)}"
    return ""


def _agree(live: Tensor, replayed: Tensor) -> bool | None:
    """Whether the two are equal where the step's is finite. None if that is nowhere."""
    if not live.is_floating_point() or live.layout != torch.strided or live.is_nested:
        return None
    if (live.shape, live.dtype) != (replayed.shape, replayed.dtype):
        return False
    finite = live.detach().isfinite()
    if not finite.any():
        return None
    return torch.allclose(live.detach()[finite], replayed.detach()[finite], rtol=_TOLERANCE)


def _inconclusive(doubts: list[str]) -> Verdict:
    return Verdict("inconclusive", [], [f"The replay was finite, but {'; and '.join(doubts)}."])
