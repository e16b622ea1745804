"""One audited model: its measurement after each backward, and its progress through the run."""

import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from gradaudit.guard import absorb, guard
from gradaudit.measure.fingerprint import Fingerprint
from gradaudit.measure.harmless_updates import MODEST_NORM
from gradaudit.measure.measurement import ALL_FINITE, Measurement, NotFinite, Scan, joint_norm
from gradaudit.measure.readings import Readings
from gradaudit.measure.sweep import Sweep
from gradaudit.measure.weights import Finiteness
from gradaudit.model.backend import Backend
from gradaudit.model.updates import Update, Updates
from gradaudit.model.user_steps import GlobalStep
from gradaudit.report.progress import ModelProgress, Round
from gradaudit.tensors.values import is_finite, real_values
from gradaudit.torch_internals.tensors import local_part
from gradaudit_protos.v1.ingest_pb2 import WeightDigests

_NORM_HISTORY = 32
_COURSE_ROUNDS = 512
_DIGEST_ROUNDS = 100

# A model's counters at one moment.
Clock = tuple[Any, ...]


class MeasuredStep:
    """What one backward left in one model."""

    model: "AuditedModel"
    number: int
    measured: Measurement
    # Of this rank's gradient, before any reduction and with loss scaling undone.
    norm: float
    healthy = True
    not_finite = ALL_FINITE
    # The parameters that are not finite on this rank.
    bad_weights: Sequence[str] = ()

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
        self.counter = GlobalStep(self.all_parameters, self.readings)
        self.finiteness = Finiteness(network.parameters, backend.weight_of)
        # The gradient norms of the latest healthy steps, and the update before the last of those.
        self.norms: deque[float] = deque(maxlen=_NORM_HISTORY)
        self.last_clean: Update | None = None
        # The latest norm of the whole gradient, after any reduction.
        self.reduced_norm = math.nan
        # For many more healthy backwards: the step, and the norm of the reduced gradient.
        self.course: deque[tuple[int, float]] = deque(maxlen=_COURSE_ROUNDS)
        # Of the latest of those: its losses, and the parts of its local gradient with their norms.
        self.losses: Sequence[float] = ()
        self.parts: Sequence[Sequence[Tensor]] = ()
        self.part_norms: Sequence[float] = ()
        # The parameters of each layer whose gradient was 0 in the latest sample of its history.
        self.idle_layers: Sequence[Sequence[Tensor]] = ()
        self._has_peers = len(backend.ranks) > 1
        self._fingerprint = Fingerprint({name: network.parameters[name] for name in compared})
        self.progress = describe(self._fingerprint.names)
        self.key: str = self.progress.model.key
        swept = [network.parameters[name] for name in self._fingerprint.names]
        self._sweep = Sweep(swept, self.progress.slice_digests)
        self._samples, self._sampled_in = b"", 0
        self._deliver: Callable[[list[bytes]], list[bytes]] | None = None
        self._custom_reduction = False
        # The losses of the backwards since the last measurement, which only accumulated.
        self.accumulated_losses: list[Tensor] = []
        # Its key may have had earlier owners, whose rounds it counts on from.
        self.round = self.first_round = self.progress.round
        # The step of the latest backward, and whether the latest verdict found the model finite.
        self.measured_step = backend.step
        self.measured_healthy = False
        # That verdict found a gradient that is far from overflowing.
        self.measured_modest = False
        # The loss scale of the latest healthy step.
        self.healthy_scale = 0.0
        # The latest step that has had a backward, and the round of its first.
        self._step_began = (-1, self.round)
        # The agent failed to measure it, so nothing is known of its gradient.
        self.missed_last_round = False
        # While a late verdict has set the counters back: what they really are.
        self._present: Clock | None = None
        # For the log: the numbers of its entries at the model's latest call and reduction, and
        # the number of each recent phase with the model's step and measured step in it.
        self.called_at = self.reduced_at = -1
        self.steps_by_phase: deque[tuple[int, int, int]] = deque(maxlen=512)
        # For the detectors: those that get each event of this model, and when a resting one is due.
        self.listeners: dict[Any, dict[Any, Any]] = {}
        self.next_due = math.inf
        self.progress.step = backend.step

    @property
    def step(self) -> int:
        return self.backend.step

    @property
    def rounds(self) -> int:
        """How many of them have been this model's own."""
        return self.round - self.first_round

    def round_of_fault(self, step: int) -> int:
        """Ranks that learn of one fault at different moments of a step must name one round."""
        began, first = self._step_began
        return first if self.backend.reduces_later and step == began else self.round

    def global_step(self, *, exactly: bool = True) -> int | None:
        """The user's number for the step under way. Reading it exactly may wait for the device."""
        if self._present is not None:
            return self.counter.earlier(self.updates)
        return self.counter.now(self.updates, exactly=exactly)

    def update_progress(self) -> None:
        progress = self.progress
        progress.step, progress.global_step = self.backend.step, self.counter.now(self.updates)

    # The measurement

    def start_measurement(
        self, number: int, loss_scale: Tensor | None, loss: Tensor | None
    ) -> Measurement | None:
        """Queue the work of this round on the device. None if that failed.

        Peers wait in the back end's calls, so those are made whatever else has failed.
        """
        backend, finiteness = self.backend, self.finiteness
        scans: Sequence[Scan] = ()
        weights: Sequence[Tensor] = ()
        pieces: list[Any] = []
        losses, self.accumulated_losses, self._deliver = self.accumulated_losses, [], None
        try:
            scans = backend.take_scans()
            if finiteness.scans or not finiteness.started:
                weights = finiteness.take_scans()
            if backend.replicas_agree and self._has_peers and not backend.updates_in_backward:
                pieces = self._fingerprint.sample()
                if pieces and not backend.topology.equal_if_shown:
                    self._sweep.advance(number, self.readings)
            if self.readings.requests:
                self._deliver = self.readings.take(pieces)
        except Exception as error:
            absorb(error)
        if backend.shares_norm:
            backend.peers.begin_waiting()
        reduced = backend.reduced_norms(scans, weights)
        if loss is not None:
            losses.append(loss)
        try:
            return Measurement(scans, reduced, weights, losses, loss_scale, pieces, backend.device)
        except Exception as error:
            absorb(error)
            return None

    def read(self, measured: Measurement | None) -> MeasuredStep | None:
        """Wait for the measurement, and have the ranks agree on it. None if it failed."""
        backend, step = self.backend, MeasuredStep()
        try:
            if measured is not None:
                if measured.transfer.event is not None and self._has_peers:
                    backend.peers.begin_waiting()
                pieces = measured.read()
                self._samples = b"".join(self._deliver(pieces) if self._deliver else pieces)
        except Exception as error:
            absorb(error)
            measured = None
        finally:
            backend.peers.waiting_since = None
        if measured is None:
            backend.agree(ALL_FINITE, None)
            return None
        step.model, step.number, step.measured = self, backend.step, measured
        shared = backend.judged_norm
        norm = measured.local_norm if shared is None else measured.reduced_parts[shared]
        step.norm, seen = norm / (measured.loss_scale or 1.0), ALL_FINITE
        if math.isfinite(measured.reduced_norm + measured.weights_norm) and not measured.suspects:
            self.finiteness.started = True
        else:
            seen, step.bad_weights = guard(self._look_closely, measured) or (ALL_FINITE, ())
        step.not_finite = (
            backend.agree(seen, measured.reduced_norm) if backend.shares_norm else seen
        )
        step.healthy = not (any(step.not_finite) or (measured.suspects and measured.certain))
        return step

    def _look_closely(self, measured: Measurement) -> tuple[NotFinite, Sequence[str]]:
        """A norm can overflow on finite values, so only the tensors themselves can tell."""
        bad_weights, bad = self.finiteness.bad_names(), not math.isfinite(measured.reduced_norm)
        if bad and not math.isnan(measured.local_norm) and not self.is_judged_late:
            bad = not all(is_finite(local_part(each)) for each in self.network.gradients())
        return NotFinite(bad, bool(bad_weights)), bad_weights

    def note_verdict(self, step: MeasuredStep | None) -> None:
        """The detectors have had it, and the model's counters are still those of its backward."""
        self.missed_last_round, self._sampled_in = step is None, self.round
        if step is None:
            self.measured_healthy = self.measured_modest = False
            self._samples = b""
            return
        measured, progress, samples = step.measured, self.progress, self._samples
        self.measured_healthy = step.healthy
        self.measured_modest = measured.reduced_norm < MODEST_NORM
        progress.loss_scale = scale = measured.loss_scale or 0.0
        self.reduced_norm = measured.reduced_norm / (scale or 1.0)
        digest = (zlib.crc32(samples) or 1) if samples else 0
        fields = (
            self.round,
            step.norm,
            self.reduced_norm,
            digest,
            step.number,
            self.backend.collectives_made,
        )
        progress.add(tuple.__new__(Round, fields))
        if step.healthy:
            self.last_clean, self.healthy_scale = self.updates.last, scale
            self.course.append((step.number, self.reduced_norm))
            self.losses, self.parts = measured.losses, measured.parts
            self.part_norms = measured.part_norms
            if math.isfinite(step.norm):
                self.norms.append(step.norm)
        if samples and (self.round % _DIGEST_ROUNDS == 0 or self.round.bit_count() == 1):
            self._send_parameter_digests()

    def finish_round(self) -> None:
        """Ranks are compared by the round, so it advances here even if nothing was measured."""
        backend, progress = self.backend, self.progress
        if self._step_began[0] != backend.step:
            self._step_began = (backend.step, self.round)
        self.measured_step = backend.step
        try:
            backend.finish_round()
        finally:
            self.round += 1
            progress.next_round()
            progress.step = backend.step
        if self._custom_reduction != backend.custom_reduction:
            progress.model.custom_reduction = self._custom_reduction = backend.custom_reduction

    # A late verdict

    def clock(self) -> Clock:
        updates = self.updates
        counts = updates.last, updates.count, updates.dropped, updates.left_out
        return self.backend.step, self.round, self.measured_step, self.counter.told, *counts

    def go_back_to(self, clock: Clock) -> None:
        """Have the counters be those of an earlier moment, until `return_to_present`."""
        self._present = self.clock()
        self._set(clock)

    def return_to_present(self) -> None:
        if self._present is not None:
            self._set(self._present)
            self._present, self.backend.earlier_weights = None, dict

    def _set(self, clock: Clock) -> None:
        updates = self.updates
        self.backend.step, self.round, self.measured_step, self.counter.told = clock[:4]
        updates.last, updates.count, updates.dropped, updates.left_out = clock[4:]

    @property
    def is_judged_late(self) -> bool:
        """Whether the script may have changed or cleared the gradients that are being judged."""
        return self._present is not None

    # Its end, and a closer look

    def note_joined_round(self) -> None:
        self._send_parameter_digests()
        self.round += 1
        self.progress.next_round()

    def release_memory(self) -> None:
        self._fingerprint.release_memory()

    def close(self) -> None:
        guard(self.readings.flush, self.backend.device)
        self.progress.removed = True
        self.backend.close()
        self._send_parameter_digests()
        self.update_progress()

    def _send_parameter_digests(self) -> None:
        samples, self._samples = self._samples, b""
        if samples:
            digests = self._fingerprint.parameter_digests(samples)
            message = WeightDigests(round=self._sampled_in, parameters=digests)
            self.progress.parameter_digests.append(message)

    def gradients_made_nonfinite(self) -> list[str]:
        """Read them once more, since the script has written something after backward."""
        values = [real_values(local_part(each)) for each in self.network.gradients()]
        return [] if is_finite(joint_norm(values, self.backend.device)) else self.bad_gradients()

    def weights_made_nonfinite(self) -> list[str]:
        """Read now what the scan after an update would show with the next backward."""
        finite = all(map(is_finite, self.finiteness.scans.values()))
        return [] if finite else self.finiteness.bad_names()

    def note_update_undone(self) -> None:
        self.finiteness.take_scans()
        self.updates.dropped += 1

    def bad_gradients(self, among: Iterable[Tensor] | None = None) -> list[str]:
        wanted = self.network.names.keys() if among is None else set(map(id, among))
        return [
            name
            for name, each in (() if self.is_judged_late else self.network.parameters.items())
            if id(each) in wanted
            and (gradient := self.network.gradient_of(each)) is not None
            and not is_finite(local_part(gradient))
        ]
