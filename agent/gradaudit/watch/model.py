"""What the agent knows of one model, however its gradients are reduced."""

import os
import time
import weakref
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradaudit.detecting.token_bucket import TokenBucket
from gradaudit.report.progress import ModelProgress, Round
from gradaudit.sites import Stack, printable
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.modules import plain_name
from gradaudit.torch_internals.tensors import local_part
from gradaudit.values import is_finite
from gradaudit.watch import user_steps
from gradaudit.watch.attributes import Attributes
from gradaudit.watch.buffers import Buffers, BufferValues
from gradaudit.watch.measurement import Measurement, Scan, joint_norm, read, scan
from gradaudit.watch.weights import Fingerprint, Finiteness
from gradaudit_protos.v1.ingest_pb2 import Model, WeightDigests

_NORM_HISTORY = 32
_DIGEST_ROUNDS = 100


@dataclass(frozen=True, slots=True)
class Update:
    """An optimizer step that touched the model."""

    optimizer: "weakref.ref[torch.optim.Optimizer]"
    stack: Stack
    step: int
    time: float


class Trouble(NamedTuple):
    """What is not finite. All ranks of a group agree on `gradient`."""

    gradient: bool
    weights: bool


class AuditedModel(ABC):
    """It holds the wrapper weakly: a model that the script drops must be freed."""

    sharded = False
    # The reduction never ends unless every parameter gets a gradient.
    needs_every_gradient = False

    def __init__(
        self,
        wrapper: nn.Module,
        root: nn.Module,
        parameters: Mapping[str, Tensor],
        group_ranks: Sequence[int],
        ordinal: Callable[[str], int],
        compared: Callable[[str], bool],
    ) -> None:
        self.wrapper: Callable[[], nn.Module | None] = weakref.ref(wrapper)
        self.root = root
        self.parameters = dict(parameters)
        self.names = {id(each): name for name, each in self.parameters.items()}
        # With the frozen and the ignored ones. They are held so that their ids stay theirs.
        self.known_parameters = {id(each): each for each in root.parameters()}
        self.device = local_part(next(iter(parameters.values()))).device
        self.buffers = Buffers(root)
        self.attributes = Attributes(root)
        self.finiteness = Finiteness(self.parameters, self.device)
        self.fingerprint = Fingerprint({n: p for n, p in parameters.items() if compared(n)})
        self.norms: deque[float] = deque(maxlen=_NORM_HISTORY)
        self.spike_allowance = TokenBucket(burst=10, rounds_per_token=100)
        self.pulse = ModelProgress(self._describe(group_ranks, ordinal))
        self.parts: list[Scan] = []
        # The weights change during backward, so a step can be neither replayed nor skipped.
        self.updates_in_backward = False
        self.compiled_wrapper: Callable[[], nn.Module | None] | None = None
        self.compare_weights = True
        self.began_nonfinite: set[str] | None = None
        # The latest forward expects a reduction, or else was made under `no_sync`.
        self.syncing = self.accumulating = False
        # A non-finite gradient of the coming update was dropped, so the rest must go too.
        self.dropping = False
        self.updates = 0
        self.skipped_updates = self.skipped_in_a_row = 0
        self.last_update: Update | None = None
        self.previous_update: Update | None = None
        self.before_update: BufferValues | None = None
        self._samples = b""

    def _describe(self, group_ranks: Sequence[int], ordinal: Callable[[str], int]) -> Model:
        whole_world = len(group_ranks) == dist.get_world_size()
        group = "world" if whole_world else f"{zlib.crc32(repr(group_ranks).encode()):08x}"
        first = dist.get_rank() == group_ranks[0] or os.environ.get("LOCAL_RANK") == "0"
        inner = compiled_inside(self.root)
        return Model(
            key=f"{group}-{ordinal(group)}",
            class_name=type(self.root if inner is None else inner).__name__,
            group_size=len(group_ranks),
            group_ranks=() if whole_world else group_ranks,
            parameter_names=map(printable, self.fingerprint.names) if first else (),
        )

    @property
    def step(self) -> int:
        return self.pulse.step

    @abstractmethod
    def reduced(self) -> bool:
        """Whether the backward that just ended reduced this model's gradients."""

    @abstractmethod
    def reduced_norms(self, weights_norms: Sequence[Tensor]) -> list[Tensor]:
        """Norms on the device, one of which is not finite on every rank if the result is not."""

    @abstractmethod
    def call_locally(self, args: Any, kwargs: Any) -> Any:
        """Run the forward with no communication."""

    def note_forward(self) -> None:
        self.syncing = torch.is_grad_enabled()

    def note_first_forward(self) -> None:
        """Buffers and frozen parameters are not scanned later, so note how they began."""
        self.began_nonfinite = {
            name
            for name, tensor in self.named_tensors().items()
            if id(tensor) not in self.names and not is_finite(local_part(tensor))
        }

    def close(self) -> None:  # noqa: B027
        """Undo what was done to the model."""

    def before_backward(self) -> None:  # noqa: B027
        """A backward is about to begin, which may be this model's."""

    def agree(self, trouble: Trouble) -> Trouble:
        """Turn what this rank sees into what the group sees."""
        return trouble

    def wire_dtype(self) -> torch.dtype | None:
        """The dtype in which gradients are summed, where it is narrower than their own."""
        return None

    def gather_weights(self, wanted: bool) -> dict[int, Tensor] | None:
        """Whole tensors for a replay to use in place of shards. Every rank must call it."""
        return {}

    def prepare_replay(self) -> None:  # noqa: B027
        """Change the modules for a replay. The sandbox undoes it."""

    def scan_group(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Local gradients that are about to be reduced together."""
        self.parts.append(Scan(parameters, joint_norm(gradients, self.device)))
        self.pulse.begin_waiting()

    def scan_gradients(self) -> bool:
        """Stand in for the hook where the script never calls the wrapper."""
        parameters = self.parameters.values()
        self.parts = [scan(each.grad, [each]) for each in parameters if each.grad is not None]
        return bool(self.parts)

    def take_reading(self, loss_scale: Tensor | None) -> Measurement:
        parts, self.parts = self.parts, []
        weights = self.finiteness.take_scans()
        compare = self.compare_weights and not self.updates_in_backward
        samples = self.fingerprint.sample() if compare else []
        self.pulse.begin_waiting()
        reading = read(
            parts, self.reduced_norms(weights), weights, loss_scale, samples, self.device
        )
        self.pulse.end_waiting()
        return reading

    def finish_step(self, reading: Measurement) -> None:
        pulse, scale = self.pulse, reading.loss_scale or 1.0
        self._samples = reading.weight_samples
        digest = self.fingerprint.digest(self._samples)
        pulse.add(
            Round(pulse.round, reading.local_norm / scale, reading.reduced_norm / scale, digest)
        )
        pulse.loss_scale = reading.loss_scale or 0.0
        pulse.step += 1
        pulse.next_round()
        finished = pulse.round - 1
        if finished % _DIGEST_ROUNDS == 0 or finished.bit_count() == 1:
            self.send_parameter_digests()

    def send_parameter_digests(self) -> None:
        samples, self._samples = self._samples, b""
        if samples:
            digests = self.fingerprint.parameter_digests(samples)
            self.pulse.parameter_digests.append(
                WeightDigests(round=self.pulse.round - 1, parameters=digests)
            )

    def note_joined_round(self) -> None:
        self.send_parameter_digests()
        self.pulse.next_round()

    def note_update(self, optimizer: torch.optim.Optimizer, stack: Stack) -> None:
        """Several optimizers may share a step. It counts once."""
        if self.last_update is None or self.last_update.step != self.step - 1:
            self.updates += 1
            self.previous_update = self.last_update
        self.last_update = Update(weakref.ref(optimizer), stack, self.step - 1, time.time())
        self.before_update = None

    def bad_gradients(self, among: Iterable[Tensor] | None = None) -> list[str]:
        wanted = self.names.keys() if among is None else set(map(id, among))
        return [
            name
            for name, each in self.parameters.items()
            if id(each) in wanted and each.grad is not None and not is_finite(local_part(each.grad))
        ]

    def global_step(self, optimizers: Iterable[torch.optim.Optimizer]) -> int | None:
        """The user's number for the step under way. It may wait for the device."""
        if self.pulse.global_step is not None:
            return self.pulse.global_step
        if (step := user_steps.framework_step()) is not None:
            return step
        step = user_steps.optimizer_step(optimizers, self.parameters.values())
        return None if step is None else step + self.skipped_updates

    def module_paths(self) -> dict[int, str]:
        modules = self.root.named_modules()
        return {id(module): plain_name(path) for path, module in modules}

    def named_tensors(self) -> dict[str, Tensor]:
        named = (*self.root.named_parameters(), *self.root.named_buffers())
        return {plain_name(name): tensor for name, tensor in named}


def trainable(root: nn.Module, ignored: Iterable[str] = ()) -> dict[str, Tensor]:
    left_out = set(ignored)
    return {
        plain_name(name): parameter
        for name, parameter in root.named_parameters()
        if parameter.requires_grad and name not in left_out
    }
