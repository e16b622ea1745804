"""What FSDP and ZeRO have in common: a rank that replays borrows the weights from its peers."""

import os
import statistics
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradaudit.backends.base.loan import Loan
from gradaudit.backends.base.norm_sharing import NormSharingBackend
from gradaudit.deadline import Deadline, ReplayStopped
from gradaudit.guard import guard
from gradaudit.measure.measurement import NotFinite, Scan, all_norms
from gradaudit.measure.transfer import gather
from gradaudit.model.backend import Backend, WrapperBackend
from gradaudit.model.network import Network
from gradaudit.model.shards import fit_whole
from gradaudit.ranks.topology import Topology

# The ranks' local norms are summed at this power, so that the largest stands out among thousands.
_POWER = 8
# They offer each other their shards when that norm is so many times its recent median.
_UNUSUAL = 2.0
_RECENT = 32
# Beyond the time that a replay may take, for the group to form.
_MARGIN_SECONDS = 3.0


class Sharded(NormSharingBackend, WrapperBackend):
    borrows_weights = True
    # How many models each set of ranks has had. A model's number is the same on all of them.
    _built: ClassVar[Counter[tuple[int, ...]]] = Counter()
    # Teachers and reference models. They are not audited, and a replay may need their weights.
    _frozen: ClassVar["WeakKeyDictionary[nn.Module, Backend]"] = WeakKeyDictionary()

    @classmethod
    def note_frozen(cls, wrapper: nn.Module) -> None:
        if not isinstance(backend := cls.around(wrapper), str):
            cls._frozen[wrapper] = backend

    @staticmethod
    def besides(models: Sequence[Backend]) -> list[Backend]:
        """The other sharded models. A replay that ran their hooks would corrupt their state."""
        others: list[Backend] = []
        sharded = (each for each in models if isinstance(each, Sharded) or each.sharded_weights())
        covered = {module for each in sharded for module in each.network.modules()}
        for each in sorted(Sharded.all(), key=lambda each: each._number):
            if not covered.issuperset(each.network.roots):
                others.append(each)
                covered.update(each.network.modules())
        return others

    def __init__(
        self, network: Network, ranks: Sequence[int], wrapper: Any, device: torch.device
    ) -> None:
        super().__init__(network, ranks, wrapper)
        self._device = device
        self._built[tuple(ranks)] += 1
        self._number = self._built[tuple(ranks)]
        # False where each rank has whole weights, and only the optimizer's state is sharded.
        self.shards_weights = True
        self._sums = self.zero()
        self._largest_norms: deque[float] = deque(maxlen=_RECENT)
        # The step is faulty or unusual, and this rank has yet to say whether it will replay.
        self._owes_answer = False
        # Some rank replays, so all meet again when that is over.
        self._waits_for_replays = False
        self._until_round_ends = ExitStack()
        # The loan that has its weights, which may be that of another model on the same ranks.
        self._loan: Loan | None = None
        # A small model is borrowed once for all replays and the capsule.
        self._fits_whole = False
        self._whole: dict[int, Tensor] = {}

    @property
    def device(self) -> torch.device:
        return self._device

    def sit_among(
        self, shards: Sequence[int], replicas: Sequence[int], part: int | None = None
    ) -> None:
        """The global ranks that have this replica's shards, and those that have this shard."""
        rank = dist.get_rank()
        self.topology = Topology(
            replica=replicas.index(rank) if len(replicas) > 1 else None,
            shard=shards.index(rank) if len(shards) > 1 else None,
            part=part,
            equal_ranks=sorted(replicas) if len(replicas) < len(self.ranks) else (),
        )
        self.replicas_agree = len(replicas) > 1

    def reduced_norms(self, scans: Sequence[Scan], weights_norms: Sequence[Tensor]) -> list[Tensor]:
        shares = guard(self._shares, scans, weights_norms)
        self._sums = self._sum(self.zero().repeat(2) if shares is None else shares)
        self._reduced_norm = self._sums[0].sqrt()
        return [self._reduced_norm]

    def _shares(self, scans: Sequence[Scan], weights_norms: Sequence[Tensor]) -> Tensor:
        local = torch.linalg.vector_norm(gather(all_norms(scans), self.device))
        return torch.stack([self._share([local, *weights_norms]), local**_POWER])

    def agree(self, seen: NotFinite, reduced_norm: float | None) -> NotFinite:
        agreed = super().agree(seen, reduced_norm)
        if any(agreed):
            self._owes_answer = not agreed.weights
        else:
            self._owes_answer = self._is_unusual(self._sums.tolist()[1])
        return agreed

    def _is_unusual(self, power_of_norm: float) -> bool:
        """Whether some rank may find a spike in this step. Every rank comes to the same answer."""
        recent = self._largest_norms
        unusual = bool(recent) and power_of_norm > _UNUSUAL**_POWER * statistics.median_low(recent)
        recent.append(power_of_norm)
        return unusual

    def ask_for_weights(self, seconds: float) -> bool:
        if self._owes_answer:
            self._owes_answer = False
            self._begin_loan(seconds)
        return self.replays_alone(made_up_weights=self.can_borrow())

    def replays_alone(self, *, made_up_weights: bool = False) -> bool:
        return self.replay_group is None and (made_up_weights or not self.shards_weights)

    def _begin_loan(self, seconds: float) -> None:
        """Each rank says for how long it wants the weights. Their random numbers name the loan."""
        wishes = torch.zeros(dist.get_world_size() + 1, dtype=torch.float64)
        wishes[dist.get_rank()], wishes[-1] = seconds, int.from_bytes(os.urandom(4), "big")
        *wanted, name = self._sum(wishes.to(self.device)).tolist()
        self._waits_for_replays = any(wanted)
        ranks = self.lending_ranks() if self._waits_for_replays else []
        if borrowers := [rank for rank in ranks if wanted[rank]]:
            key = f"gradaudit/loan/{name:.0f}/{ranks[0]}"
            self._until_round_ends.enter_context(self.loan(key, borrowers, max(wanted)))

    def lending_ranks(self) -> list[int]:
        """The global ranks that have a piece of one of this rank's weights."""
        return sorted({rank for each in self.sharded_weights() for rank in each.lengths})

    @contextmanager
    def loan(self, key: str, borrowers: Sequence[int], seconds: float) -> Iterator[None]:
        """All lending ranks enter it together. It covers every model on the same ranks."""
        models = [each for each in Sharded.all() if each.ranks == self.ranks]
        weights = {each._number: each.sharded_weights() for each in models}
        deadline = Deadline(seconds + _MARGIN_SECONDS)
        loan = Loan(key, self.lending_ranks(), borrowers, weights, deadline)
        borrowing = models if dist.get_rank() in borrowers else []
        for each in borrowing:
            each._loan, each._fits_whole = loan, fit_whole(weights[each._number])
        try:
            yield
        finally:
            for each in borrowing:
                each._loan, each._whole = None, {}
            loan.end()

    def can_borrow(self) -> bool:
        return self._loan is not None

    def borrow(self, number: int) -> Tensor:
        if number in self._whole:
            return self._whole[number]
        if self._loan is None:
            raise ReplayStopped("it needs weights of which this rank holds only a part")
        whole = self._loan.borrow(self._number, number, self.device)
        if self._fits_whole:
            self._whole[number] = whole
        return whole

    def finish_round(self) -> None:
        super().finish_round()
        guard(self.ask_for_weights, 0.0)
        if self._waits_for_replays:
            self._waits_for_replays = False
            guard(self._until_round_ends.close)
            self.any_rank(False)  # None leaves the job, or gives up on a vote, before the rest.
