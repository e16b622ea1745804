"""What a back end must say: how a model is spread over ranks, measured and replayed."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.measure.measurement import NotFinite, Scan, all_norms
from gradaudit.model.network import Network
from gradaudit.model.shards import ShardedWeight
from gradaudit.ranks.collectives import COLLECTIVES
from gradaudit.ranks.peers import PeerState
from gradaudit.ranks.topology import Topology
from gradaudit.torch_internals.tensors import local_part

B = TypeVar("B", bound="WrapperBackend")
# Gives a replay's copy of a module.
CopyOf = Callable[[Any], Any]


class Backend:
    """The rest of the agent asks a back end what it can do, never what it is."""

    # What messages call the wrapper. Empty where there is none, and so no reduction either.
    wrapper_name = ""
    # A call of the wrapper holds backwards and updates, so only the calls inside it are forwards.
    wrapper_runs_the_loop = False
    # It trains even if the script calls the modules inside it. Cleared once it is called to train.
    may_be_bypassed = False
    # One rank holds whole parameters, so it can replay a step or audit it in depth by itself.
    holds_whole_model = True
    # Peers have met in a collective by the time that the model is audited.
    meets_peers_when_built = False
    # A gradient that is not finite after backward may have come from a peer.
    values_cross_ranks = False
    # The ranks share the norm of the whole gradient in each step, whatever the script does.
    shares_norm = False
    # Which of `reduced_norms` is that of the ranks that compute one batch with this one. It stands
    # for each one's own, so that all of them see the same spikes.
    judged_norm: int | None = None
    # A rank whose own gradient is finite may be the origin, or be needed by the origin's replay.
    replays_on_every_rank = False
    # The ranks that must replay together, since forward has collectives among them.
    replay_group: Any = None
    # Its modules are given what other ranks have computed, and their gradients too.
    receives_activations = False
    # Peers lend it the weights for a replay, which must then run before the round is finished.
    borrows_weights = False
    # What the wrapper multiplies each loss by, other than a scaler's scale. A replay leaves it out.
    loss_factor = 1.0
    # Its modules can be rebuilt in a process that has no peers. Else a capsule has one operation.
    fits_in_a_capsule = True
    # Its verdict needs no collective and no peer's weights, so it may come after the update.
    may_be_judged_late = False

    def __init__(self, network: Network, ranks: Sequence[int] = (0,)) -> None:
        self.network = network
        # The global ranks that train this model together.
        self.ranks = ranks
        self.topology = Topology()
        self.peers = PeerState()
        self.step = 0
        self.wrapper: Callable[[], nn.Module | None] = lambda: None
        self.compiled_wrapper: Callable[[], nn.Module | None] = lambda: None
        # The reduction never ends unless every parameter gets a gradient.
        self.needs_every_gradient = False
        # The weights change during backward, so a step can be neither replayed nor skipped.
        self.updates_in_backward = False
        # Its latest step has replayed a CUDA graph.
        self.in_graph = False
        # The topology's `equal_ranks` are meant to hold equal weights.
        self.replicas_agree = False
        # Where rounds need not be in step, this count at a backward shows whether they are.
        self.collectives_made = 0
        # The script reduces gradients its own way, which may keep replicas apart.
        self.custom_reduction = False
        # The script shares gradients after backward, so peers learn of a fault only at the update.
        self.reduces_later = False
        # The dtype in which gradients are summed, where it is narrower than their own.
        self.wire_dtype: torch.dtype | None = None
        # The latest forward expects a reduction, or else was made under `no_sync`.
        self.syncing = self.accumulating = False
        # The local gradients that the backward under way has handed over.
        self.scans: list[Scan] = []
        # The norm of each gradient that exists, where the script's clipping has just computed it.
        self.clipping_norms: Sequence[Tensor] | None = None
        # During a late verdict: the weights from before the updates since, by the parameter's id.
        self.earlier_weights: Callable[[], Mapping[int, Tensor]] = dict

    # How it is spread

    @property
    def device(self) -> torch.device:
        return next(iter(self.network.parameters.values())).device

    @property
    def is_known_by_its_modules(self) -> bool:
        """Whether a forward is known by the calls of its modules, and not by a wrapper's."""
        return not self.wrapper_name or self.wrapper_runs_the_loop or self.may_be_bypassed

    def compared_parameters(self) -> Iterable[str]:
        """The names of those in which the topology's `equal_ranks` must agree."""
        return self.network.parameters if self.replicas_agree else ()

    def is_dropped(self) -> bool:
        """Whether the script has let go of the model."""
        return self.wrapper() is None

    def is_outdated(self) -> bool:
        """Whether the wrapper now trains parameters that were not there, or frozen, at first."""
        return False

    def trains(self, parameter: Tensor) -> bool:
        """Whether a parameter that the model uses is one that the script has accounted for."""
        return id(parameter) in self.network.names

    # The values that this rank has of a parameter, between two steps.
    own_part = staticmethod(local_part)

    def weight_of(self, parameter: Tensor) -> Tensor:
        """This rank's values of it, as the step that is being judged had them."""
        earlier = self.earlier_weights().get(id(parameter))
        return self.own_part(parameter) if earlier is None else earlier

    def name_where_not_finite(self, name: str, own_part: Tensor) -> str:
        """Of the user's parameters that this one joins, the first that has such a value here."""
        return name

    def parameter_behind(self, used: Tensor) -> Tensor:
        """The script's parameter, where forward is given a copy of it."""
        return used

    def note_compiled(self, compiled: nn.Module) -> None:
        self.compiled_wrapper = weakref.ref(compiled)

    def close(self) -> None:
        """Undo what was done to the model."""

    # How it is measured

    def audits_deeply(self) -> bool:
        """Whether its operations can be followed in training, back to the script's parameters."""
        return self.holds_whole_model

    def note_forward(self) -> None:
        self.syncing = torch.is_grad_enabled()

    def before_backward(self) -> None:
        """A backward is about to begin, which may be this model's."""

    def backward_failed(self) -> None:
        self.scans = []
        self.peers.end_waiting()

    def has_gradients_to_measure(self) -> bool:
        """Asked once after each backward. False while gradients only accumulate on each rank."""
        return bool(self.scans)

    def sort_key(self) -> tuple[int, ...]:
        """Orders the models that one backward reached. The first one's step labels a fault."""
        return ()

    def has_unmeasured_gradients(self, optimizer: Optimizer) -> bool:
        """Asked before each update: whether it is about to apply gradients that nothing saw."""
        return False

    def take_scans(self) -> list[Scan]:
        scans, self.scans = self.scans, []
        return scans

    def reduced_norms(self, scans: Sequence[Scan], weights_norms: Sequence[Tensor]) -> list[Tensor]:
        """Norms on the device, one of which is not finite on every rank if the result is not."""
        return all_norms(scans)

    def agree(self, seen: NotFinite, reduced_norm: float | None) -> NotFinite:
        """Turn what this rank sees into what the group sees. The norm is None if it went unread."""
        return seen

    def finish_round(self) -> None:
        """Called once for each measurement, whatever has failed since it began."""
        self.step += 1
        self.syncing = False

    def own_loss_scale(self) -> Tensor | None:
        """That of a scaler which the wrapper has inside it."""

    def drop_update(self) -> bool:
        """Keep the coming update from the weights. False where clearing each `grad` does that."""
        return False

    def note_update(self, optimizer: Optimizer) -> None:
        """The optimizer has stepped, or a scaler has skipped its step."""

    def note_update_in_backward(self, parameters: Sequence[Tensor]) -> None:
        """An optimizer is about to step these from a hook, perhaps in a device's thread."""

    # How it is replayed

    def ask_for_weights(self, seconds: float) -> bool:
        """Before the round is finished: this rank will replay it for so long, or with 0 not at all.

        Return whether it can do so with no peer replaying too. Lenders wait for the round's end.
        """
        return self.replays_alone()

    def replays_alone(self, *, made_up_weights: bool = False) -> bool:
        """Whether it can be replayed at any moment, with no help from a peer."""
        return self.holds_whole_model

    def sharded_weights(self) -> Sequence[ShardedWeight]:
        """Those of which forward needs more than this rank has."""
        return ()

    def can_borrow(self) -> bool:
        return False

    def borrow(self, number: int) -> Tensor:
        """The whole of the sharded weight at this place. It may raise `ReplayStopped`."""
        raise NotImplementedError

    def was_received(self, storage: int) -> bool:
        """Whether another rank has filled it."""
        return storage in COLLECTIVES.received

    def micro_batch_of(self, backward: int) -> int | None:
        """Of the step's backward with this number."""
        return backward

    def prepare_replay(self, copy_of: CopyOf) -> None:
        """Change the copies of the modules for a replay."""

    def call_locally(self, copy_of: CopyOf, args: Any, kwargs: Any) -> Any:
        """Do to the copy what a call of the wrapper does, with no communication."""
        return copy_of(self.network.roots[0])(*args, **kwargs)


class Audits(Protocol):
    """Where a back end hands in the models that its patches notice."""

    def expect_wrapper(self) -> bool:
        """A wrapper is being built or first called. Return whether such are audited unasked."""

    def wants(self, wrapper: nn.Module) -> bool:
        """False for one that is audited, lies inside one that is, or is to be left alone."""

    def audit(self, wrapper: nn.Module) -> object:
        """Audit it, or say why not."""

    def adopt(self, backend: Backend) -> Any:
        """Audit a model that no module wraps. Return None if the agent cannot start."""

    def release(self, model: Any) -> None:
        """End the audit that `adopt` has begun."""

    def leave_alone(self, root: nn.Module) -> None:
        """No wrapper in this module is to be audited."""


class WrapperBackend(Backend):
    """A back end whose models are known by a wrapper. `backends/__init__.py` lists them."""

    _open: ClassVar["weakref.WeakSet[WrapperBackend]"] = weakref.WeakSet()

    def __init__(self, network: Network, ranks: Sequence[int], wrapper: Any) -> None:
        super().__init__(network, ranks)
        self.wrapper = weakref.ref(wrapper)
        self._open.add(self)

    def close(self) -> None:
        self._open.discard(self)

    @classmethod
    def all(cls: type[B]) -> list[B]:
        """The audited models of this kind, for its patches to look through."""
        return [each for each in WrapperBackend._open if isinstance(each, cls)]

    @classmethod
    def claims(cls, module: nn.Module) -> bool:
        """Whether this is such a wrapper. A pipeline's is no module."""
        return False

    @classmethod
    def around(cls, wrapper: Any) -> "Backend | str":
        """The back end for a claimed wrapper, or the reason why it cannot be audited."""
        raise NotImplementedError
