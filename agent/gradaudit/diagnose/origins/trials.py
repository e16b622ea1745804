"""Replays of a step with something changed, each of which gives the norm of its gradient."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from gradaudit.deadline import Deadline
from gradaudit.diagnose.origins.step import Spiked, Step
from gradaudit.diagnose.replay.tracer import Tracer
from gradaudit.record.entries import BACKWARD, Entry, ExternalTensor, needed_for
from gradaudit.tensors.values import real_values

# What a trial uses in place of the step's own tensors.
Changes = Mapping[ExternalTensor, Tensor]


class TrialFailed(Exception):
    """The replay did not get to its end, or cannot stand for the step."""


def batch_of(entries: Sequence[Entry]) -> list[ExternalTensor]:
    """What the step was handed, other than weights, in the order of first use."""
    slots = dict.fromkeys(slot for entry in entries for slot in entry.inputs)
    return [each for each in slots if isinstance(each, ExternalTensor) and not each.is_weight]


def micro_batches(step: Step) -> list[Step]:
    ends = [entry for entry in step.entries if entry.kind == BACKWARD]
    return [replace(step, entries=needed_for(list(step.entries), [end])) for end in ends]


def gradient_norm(
    step: Step, deadline: Deadline, changes: Changes | None = None, tracer: Tracer | None = None
) -> float:
    """At a loss scale of 1. Where only a layer or the loss has spiked, it is that instead.

    Where ranks replay together, it is the largest of theirs.
    """
    spiked = step.spiked or Spiked(0.0, 0.0)
    tracer, norms = tracer or Tracer(deadline), []
    replay = step.replay(deadline, tracer)
    replay.watch_gradients(step.model, lambda _name, _gradient: None)

    def note_gradient(name: str, gradient: Tensor) -> None:
        counts = spiked.is_whole or name in spiked.parameters
        norms.append(_norm(gradient) if counts else 0.0)

    replay.on_gradient = note_gradient
    if spiked.is_loss:
        replay.on_loss = lambda loss: norms.append(_norm(loss))
    tracer.exchange = step.exchange
    if step.exchange is not None:
        step.exchange.begin_trial()
    with changed(changes or {}):
        replay.run()
    if replay.failure:
        raise TrialFailed(replay.failure)
    if tracer.guessed_collective:
        raise TrialFailed("the step has a collective, whose result a replay lacks")
    if not norms:
        raise TrialFailed("no gradient reached the model")
    return step.most(math.hypot(*norms)) * (1.0 if spiked.is_loss else step.model.loss_factor)


def _norm(gradient: Tensor) -> float:
    values = real_values(gradient)
    wide = torch.float64 if values.dtype == torch.float64 else torch.float32
    return float(torch.linalg.vector_norm(values, dtype=wide))


@contextmanager
def changed(changes: Changes) -> Iterator[None]:
    before = [(slot, slot.held, slot.copied) for slot in changes]
    for slot, value in changes.items():
        slot.held, slot.copied = value, True
    try:
        yield
    finally:
        for slot, value, copied in before:
            slot.held, slot.copied = value, copied
