"""Digests of a replica's batches, which the auditor compares, and samplers that never reshuffle."""

import functools
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.base.findings import set_place
from gradaudit.diagnose.origins.trials import batch_of
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.record.entries import BACKWARD, MODEL, OP, Entry, needed_for
from gradaudit.record.random_state import Generators
from gradaudit.sites import Place, Stack
from gradaudit.tensors import nested
from gradaudit.tensors.checksums import checksum
from gradaudit.tensors.values import host_bytes
from gradaudit.torch_internals.tensors import has_history, has_plain_values
from gradaudit_protos.v1.ingest_pb2 import BatchDigest

KIND = "duplicate_data"
# So many rounds in a row make one digest. The first begins at round 0, the others at powers of 4.
_ROUNDS = 4
# Inputs that hardly change, such as a grid of coordinates, are no batches.
_DIFFERENT_BATCHES = 3
_TENSORS_PER_ROUND = 64


@dataclass(slots=True)
class _Window:
    first: int
    digest: BatchDigest | None = None
    # A digest of each round's inputs.
    inputs: dict[int, int] = field(default_factory=dict)
    # Of what else led to those rounds' backwards, such as the labels.
    rest: int = 0
    # The random generators were as at its forward when the latest backward ended.
    without_chance: bool = True
    # Of the round under way.
    tensors: int = 0
    random_state: object = None


@dataclass(slots=True)
class _Pass:
    """One iteration over a sampler."""

    epoch: int
    stack: Stack
    # The pass before it trained the model, in the same order.
    repeats: bool
    training_calls: int = 0


class DuplicateData(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._windows: dict[AuditedModel, _Window] = {}
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        # The latest pass, until the model's calls have shown whether it is for training.
        self._undecided: _Pass | None = None

    def wrapper_called(self, model: AuditedModel, args: Any, kwargs: Any) -> None:
        if self._undecided is not None:
            self._follow_pass(self._undecided, model)
        if (window := self._windows.get(model)) is None:
            window = self._windows[model] = _Window(0)
        if len(model.backend.ranks) == 1 or self.context.options.ignores(KIND):
            self.rest(model)
        elif window.first <= model.round and torch.is_grad_enabled():
            self._digest(model, window, nested.find((args, kwargs)))

    def _digest(self, model: AuditedModel, window: _Window, tensors: list[torch.Tensor]) -> None:
        if window.digest is None:
            global_step = model.global_step(exactly=False)
            window.digest = BatchDigest(
                round=window.first, step=model.step, global_step=global_step, norm=0
            )
        if window.random_state is None:
            window.random_state = _random_state(model)
        # What has a gradient is another model's output.
        data = [each for each in tensors if not has_history(each) and _is_readable(each)]
        if data := data[: _TENSORS_PER_ROUND - window.tensors]:
            window.tensors += len(data)
            add = functools.partial(self.guarded, _add_inputs, window, model.round)
            model.readings.ask([checksum(each) for each in data], add)

    def before_measurement(self, models: Sequence[AuditedModel], loss: torch.Tensor | None) -> None:
        for model in models:
            if (window := self._windows.get(model)) is None:
                if not model.backend.wrapper_name:
                    self.rest(model)
            elif window.digest is not None and model.round < window.first + _ROUNDS:
                window.without_chance &= window.random_state == _random_state(model)
                window.tensors, window.random_state = 0, None
                tensors, picks = _rest_of_step(self.context.record.entries)
                model.readings.ask(tensors, functools.partial(_add_rest, window, picks))

    def after_backward(self, step: MeasuredStep) -> None:
        model, window = step.model, self._windows.get(step.model)
        if window is None or (digest := window.digest) is None or model.round < window.first:
            return
        digest.norm += step.norm
        if model.round >= window.first + _ROUNDS - 1:
            inputs = [window.inputs.get(window.first + each) for each in range(_ROUNDS)]
            if None not in inputs and len(set(inputs)) >= _DIFFERENT_BATCHES:
                digest.value = zlib.crc32(repr(inputs).encode(), window.rest)
                if not window.without_chance:
                    digest.ClearField("norm")
                model.progress.batch_digests.append(digest)
            self._windows[model] = _Window(first := max(16, 4 * window.first))
            self.rest(model, first - model.round)

    def model_removed(self, model: AuditedModel) -> None:
        self._windows.pop(model, None)

    def sampler_started(self, sampler: Any) -> None:
        if sampler.shuffle and not self.context.options.ignores(KIND):
            last = self._passes.get(sampler)
            repeats = last is not None and last.epoch == sampler.epoch and last.training_calls > 1
            begun = _Pass(sampler.epoch, sites.current_stack(), repeats)
            self._undecided = self._passes[sampler] = begun
            self.set_busy(True)

    def _follow_pass(self, begun: _Pass, model: AuditedModel) -> None:
        """An evaluation may keep its order, and so may a look at the first batch."""
        training = torch.is_grad_enabled()
        begun.training_calls += training
        if not training or begun.training_calls > 1:
            self._undecided = None
            self.set_busy(False)
        if begun.training_calls > 1 and begun.repeats:
            self._report_order(begun, model)

    def _report_order(self, begun: _Pass, model: AuditedModel) -> None:
        if (finding := self.findings.once(KIND, model, sites.user_line(begun.stack))) is None:
            return
        set_place(finding, Place(begun.stack))
        finding.severity = "info"
        finding.summary = "each epoch has the same order: the sampler's `set_epoch` is not called"
        finding.evidence.why = (
            "A `DistributedSampler` shuffles by its epoch, so each rank gets the same samples in"
            " the same batches again."
        )
        finding.evidence.fix = "Call `sampler.set_epoch(epoch)` before each pass over the loader."
        self.findings.publish(finding)


def _add_inputs(window: _Window, number: int, read: list[bytes]) -> None:
    window.inputs[number] = zlib.crc32(b"".join(read), window.inputs.get(number, 0))


def _add_rest(window: _Window, picks: bytes, read: list[bytes]) -> None:
    window.rest = zlib.crc32(b"".join(read) + picks, window.rest)


def _rest_of_step(entries: list[Entry]) -> tuple[list[torch.Tensor], bytes]:
    """Checksums of what the loss was handed, and which parts of its tensors it picked."""
    if not entries or entries[-1].kind != BACKWARD:
        return [], b""
    entries = needed_for(entries, entries[-1:])
    loss = [each for each in entries if each.kind != MODEL]
    given = [each.value for each in batch_of(loss) if not each.has_history]
    sums = [checksum(each) for each in given[:_TENSORS_PER_ROUND] if _is_readable(each)]
    sums += [each.generator_state for each in loss if each.generator_state is not None]
    made = {slot: at for each in entries for at, slot in enumerate(each.outputs) if slot}
    operations = (each for each in loss if each.kind == OP)
    picks = [(list(map(made.get, each.inputs)), _integers(each.args)) for each in operations]
    return sums, repr(picks).encode()


def _integers(value: Any) -> list[int]:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, tuple | list):
        return [number for each in value for number in _integers(each)]
    return [value] if isinstance(value, int) else []


def _is_readable(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and has_plain_values(tensor) and not isinstance(tensor, torch.nn.Parameter)


def _random_state(model: AuditedModel) -> object:
    state = Generators([model.backend.device]).capture()
    generators = [host_bytes(each) for each in (state.cpu, state.device) if each is not None]
    return generators, state.decoded().python
