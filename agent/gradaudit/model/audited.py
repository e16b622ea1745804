"""One audited model: its measurement after each backward, and its progress through the run."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from gradaudit.guard import guard
from gradaudit.hooks import live
from gradaudit.measure import measurement
from gradaudit.measure.harmless_updates import MODEST_NORM
from gradaudit.measure.measurement import Measurement, NotFinite
from gradaudit.measure.readings import Readings
from gradaudit.measure.sweep import Sweep
from gradaudit.measure.weights import Fingerprint, Finiteness
from gradaudit.model.backend import Backend
from gradaudit.model.updates import Updates
from gradaudit.model.user_steps import GlobalStep
from gradaudit.report.progress import ModelProgress, Round
from gradaudit.tensors.values import is_finite, real_values
from gradaudit.torch_internals.tensors import local_part
from gradaudit_protos.v1.ingest_pb2 import WeightDigests

_NORM_HISTORY = 32
_DIGEST_ROUNDS = 100


@dataclass(slots=True)
class MeasuredStep:
    """What one backward left in one model."""

    model: "AuditedModel"
    number: int
    measured: Measurement
    not_finite: NotFinite
    # The parameters that are not finite on this rank.
    bad_weights: list[str]

    @property
    def norm(self) -> float:
        """Of this rank's gradient, before any reduction and with loss scaling undone."""
        measured, shared = self.measured, self.model.backend.judged_norm
        norm = measured.local_norm if shared is None else measured.reduced_parts[shared]
        return norm / (measured.loss_scale or 1.0)

    @property
    def healthy(self) -> bool:
        return not any(self.not_finite) and not (self.measured.suspects and self.measured.certain)

    @property
    def scaler_may_explain(self) -> bool:
        """Below 1 a scaler no longer undoes its own work: the scale has collapsed."""
        return (self.measured.loss_scale or 0) >= 1 and not self.not_finite.weights


class AuditedModel:
    def __init__(
        self, backend: Backend, describe: Callable[[list[str]], ModelProgress], compared: list[str]
    ) -> None:
        """`compared` names the parameters in which replicas must agree."""
        self.backend = backend
        self.network = network = backend.network
        self.all_parameters = list(network.parameters.values())
        self.updates = Updates()
        self.readings = Readings()
        self.finiteness = Finiteness(network.parameters, backend.own_part)
        # The gradient norms of the latest healthy steps.
        self.norms: deque[float] = deque(maxlen=_NORM_HISTORY)
        self._fingerprint = Fingerprint({name: network.parameters[name] for name in compared})
        self.progress = describe(self._fingerprint.names)
        swept = [network.parameters[name] for name in self._fingerprint.names]
        self._sweep = Sweep(swept, self.progress.slice_digests)
        self._global_step = GlobalStep(network.names, live.optimizers)
        self._samples = b""
        self._first_round = self.round
        # The step of the latest backward, and whether that left the model finite.
        self.measured_step = self.step
        self.measured_healthy = False
        # That backward left a gradient that is far from overflowing.
        self.measured_modest = False
        # The latest step that has had a backward, and the round of its first.
        self._step_began = (-1, self.round)
        # The agent failed to measure it, so nothing is known of its gradient.
        self.missed_last_round = False
        self.update_progress()

    @property
    def key(self) -> str:
        return self.progress.model.key

    @property
    def step(self) -> int:
        return self.backend.step

    @property
    def round(self) -> int:
        return self.progress.round

    @property
    def rounds(self) -> int:
        """How many of them have been this model's own. Its key may have had earlier owners."""
        return self.round - self._first_round

    def round_of_fault(self, step: int) -> int:
        """Ranks that learn of one fault at different moments of a step must name one round."""
        began, first = self._step_began
        return first if self.backend.reduces_later and step == began else self.round

    def global_step(self, *, exactly: bool = True) -> int | None:
        """The user's number for the step under way. Reading it exactly may wait for the device."""
        updates = self.updates
        skipped = updates.dropped + updates.left_out
        return self._global_step.now(updates.count, updates.left_out, skipped, exactly=exactly)

    def update_progress(self, *, with_global_step: bool = False) -> None:
        self.progress.step = self.step
        if self.progress.model.custom_reduction != self.backend.custom_reduction:
            self.progress.model.custom_reduction = self.backend.custom_reduction
        if with_global_step:
            self.progress.global_step = self.global_step(exactly=False)

    def measure(self, loss_scale: Tensor | None, loss: Tensor | None = None) -> MeasuredStep | None:
        """None if it failed. Each piece is guarded, since peers wait in the back end's calls."""
        backend = self.backend
        scans = guard(backend.take_scans) or []
        weights = guard(self.finiteness.take_scans) or []
        compares = backend.replicas_agree and not backend.updates_in_backward
        samples = (guard(self._fingerprint.sample) if compares else None) or []
        if samples and not backend.topology.equal_if_shown:
            guard(self._sweep.advance, self.round, self.readings)
        samples += self.readings.wanted()
        backend.peers.begin_waiting()
        reduced = backend.reduced_norms(scans, weights)
        arguments = (scans, reduced, weights, loss_scale, samples, backend.device, loss)
        measured = guard(measurement.read, *arguments)
        backend.peers.end_waiting()
        if measured is None:
            backend.agree(NotFinite(), None)
            return None
        measured.weight_samples = guard(self.readings.deliver, measured.weight_samples) or b""
        seen, bad_weights = guard(self._look_closely, measured) or (NotFinite(), [])
        not_finite = backend.agree(seen, measured.reduced_norm)
        return MeasuredStep(self, self.step, measured, not_finite, bad_weights)

    def _look_closely(self, measured: Measurement) -> tuple[NotFinite, list[str]]:
        """A norm can overflow on finite values, so only the tensors themselves can tell."""
        if math.isfinite(measured.reduced_norm + measured.weights_norm) and not measured.suspects:
            self.finiteness.note_finite()
            return NotFinite(), []
        bad_weights = self.finiteness.bad_names()
        gradients = (local_part(each) for each in self.network.gradients())
        bad = not math.isfinite(measured.reduced_norm) and (
            math.isnan(measured.local_norm) or not all(map(is_finite, gradients))
        )
        return NotFinite(bad, bool(bad_weights)), bad_weights

    def finish_round(self, step: MeasuredStep | None) -> None:
        """Ranks are compared by the round, so it advances here even if nothing was measured."""
        finished = self.round
        if self._step_began[0] != self.step:
            self._step_began = (self.step, finished)
        self.measured_step, self.measured_healthy = self.step, bool(step and step.healthy)
        self.measured_modest = step is not None and step.measured.reduced_norm < MODEST_NORM
        self.missed_last_round = step is None
        try:
            self.backend.finish_round()
            self._samples = step.measured.weight_samples if step else b""
            if step is not None:
                self._record(step)
        finally:
            self.progress.next_round()
            self.update_progress()
        if finished % _DIGEST_ROUNDS == 0 or finished.bit_count() == 1:
            self._send_parameter_digests()

    def _record(self, step: MeasuredStep) -> None:
        scale = step.measured.loss_scale
        reduced_norm = step.measured.reduced_norm / (scale or 1.0)
        digest = self._fingerprint.digest(self._samples)
        made = self.backend.collectives_made
        self.progress.add(Round(self.round, step.norm, reduced_norm, digest, step.number, made))
        self.progress.loss_scale = scale or 0.0
        if step.healthy and math.isfinite(step.norm):
            self.norms.append(step.norm)

    def note_joined_round(self) -> None:
        self._send_parameter_digests()
        self.progress.next_round()

    def close(self) -> None:
        guard(self.readings.flush)
        self.progress.removed = True
        self.backend.close()
        self._send_parameter_digests()
        self.update_progress(with_global_step=True)

    def _send_parameter_digests(self) -> None:
        samples, self._samples = self._samples, b""
        if samples:
            digests = self._fingerprint.parameter_digests(samples)
            self.progress.parameter_digests.append(
                WeightDigests(round=self.round - 1, parameters=digests)
            )

    def spoilt_gradients(self) -> list[str]:
        """Read them once more, since the script has written something after backward."""
        values = [real_values(local_part(each)) for each in self.network.gradients()]
        finite = is_finite(measurement.joint_norm(values, self.backend.device))
        return [] if finite else self.bad_gradients()

    def spoilt_weights(self) -> list[str]:
        """Read now what the scan after an update would show with the next backward."""
        finite = all(map(is_finite, self.finiteness.pending_scans()))
        return [] if finite else self.finiteness.bad_names()

    def note_update_undone(self) -> None:
        self.finiteness.take_scans()
        self.updates.note_undone()

    def bad_gradients(self, among: Iterable[Tensor] | None = None) -> list[str]:
        wanted = self.network.names.keys() if among is None else set(map(id, among))
        return [
            name
            for name, each in self.network.parameters.items()
            if id(each) in wanted and each.grad is not None and not is_finite(local_part(each.grad))
        ]
