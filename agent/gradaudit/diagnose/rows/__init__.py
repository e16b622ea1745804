"""The rows of the data set that are to blame for a step.

A row is named only if the step is sound with other samples of the batch in its place, and still
at fault with just that row put back.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradaudit.deadline import Deadline, ReplayStopped
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.diagnose.origins.step import Step
from gradaudit.diagnose.origins.trials import TrialFailed, batch_of, gradient_norm, micro_batches
from gradaudit.diagnose.rows.layout import Layout, Sample, layout_of
from gradaudit_protos.v1.ingest_pb2 import Finding

_MOST_ROWS = 8
_STANDS_OUT = 5.0


class Rows(NamedTuple):
    # Indices into the data set, or for an iterable one the positions in a stream.
    rows: Sequence[int] = ()
    # Where they lie in the step's batch.
    places: Sequence[int] = ()
    samples: Sequence[Sample] = ()

    def write_into(self, finding: Finding) -> None:
        if self.places:
            finding.evidence.samples[:] = self.places
        if not self.samples or not (batch := self.samples[0].batch).is_stream:
            finding.cause.rows[:] = self.rows
            return
        if any(each.batch is not batch for each in self.samples):
            return
        stream, evidence = "the stream", finding.evidence
        if batch.worker is not None:
            stream, evidence.worker = f"the stream of worker {batch.worker}", batch.worker
        evidence.stream_positions[:] = self.rows
        where = f"at {', '.join(map(str, self.rows))}"
        if not self.rows:
            in_order = ", ".join(str(batch.indices[each.place]) for each in self.samples)
            where = (
                f"among {batch.indices[0]} to {batch.indices[-1]}: at {in_order}, if the collate"
                " function keeps their order"
            )
        evidence.notes.append(f"In {stream}, counted from 0, it is {where}.")


def find_rows(
    step: Step,
    bound: float,
    deadline: Deadline,
    hints: Sequence[Sequence[int]] = (),
    *,
    batch_is_to_blame: bool,
) -> Rows:
    """`step` has one backward, and is sound with a norm below `bound`. `hints` are places."""
    deadline = Deadline(deadline.left / 2)  # The rest is for the capsule.
    try:
        if (layout := layout_of(step, deadline)) is None:
            return Rows()
        indices = [(mark, each.batch.indices[each.place]) for mark, each in layout.samples.items()]
        digest = zlib.crc32(repr(indices).encode())
        if step.most(digest) != -step.most(-digest):  # Ranks that replay together try one batch.
            return Rows()
        if len(layout.samples) == 1:  # There is no other sample to try.
            given = sum(each.value.ndim > 0 for each in batch_of(step.entries))
            marks = (
                list(layout.samples) if batch_is_to_blame and len(layout.slices) == given else []
            )
        else:
            marks = sorted(_Search(step, layout, bound, deadline).guilty(hints))
    except (TrialFailed, ReplayStopped):
        return Rows()
    return Rows(layout.rows_of(marks), layout.places_of(marks), [layout.samples[n] for n in marks])


def name_rows(finding: Finding, step: Step, diagnosis: Diagnosis, deadline: Deadline) -> None:
    """For a value that is not finite."""
    origin, parts = diagnosis.origin, micro_batches(step)[diagnosis.micro_batch or 0 :]
    if origin is None or origin.phase not in ("input", "forward", "backward") or not parts:
        return
    # Where weights have grown, the largest sample overflows first and is innocent all the same.
    narrow = origin.output is not None and origin.output.dtype == "float16" and origin.output.infs
    grown = origin.far and not (origin.far.argument or origin.far.looked_up)
    if origin.phase == "input" or not (narrow or grown):
        held_it, parts[0].exchange = origin.phase == "input", None  # The peers have gone on.
        rows = find_rows(parts[0], math.inf, deadline, origin.positions, batch_is_to_blame=held_it)
        rows.write_into(finding)


class _Search:
    """It knows samples by their marks."""

    def __init__(self, step: Step, layout: Layout, bound: float, deadline: Deadline) -> None:
        self._step = step
        self._layout = layout
        self._bound = bound
        self._deadline = deadline
        self._all = list(layout.samples)
        self._most = min(_MOST_ROWS, len(self._all) // 2)

    def guilty(self, hints: Sequence[Sequence[int]]) -> set[int]:
        tried = []
        for suspects in self._suspects(hints):
            if 0 < len(suspects) <= self._most and suspects not in tried:
                tried.append(suspects)
                if guilty := self._confirmed(suspects):
                    return guilty
        return set()

    def _suspects(self, hints: Sequence[Sequence[int]]) -> Iterator[set[int]]:
        """The guesses that cost least come first."""
        yield from self._outliers()
        for places in hints:
            if max(places, default=0) < len(self._all):
                yield {self._all[each] for each in places}
        yield self._bisect()
        worst: set[int] = set()
        while len(worst) < self._most and (another := self._worst(worst)):
            yield (worst := worst | another)

    def _outliers(self) -> Iterator[set[int]]:
        for slot, (axis, marks) in self._layout.slices.items():
            if slot.value.is_floating_point():
                values = slot.value.movedim(axis, 0).reshape(len(marks), -1).float()
                sizes = values.abs().amax(1).nan_to_num(math.inf, math.inf)
                far = sizes > _STANDS_OUT * sizes.median()
                yield set(itertools.compress(marks, far.tolist())) & set(self._all)

    def _bisect(self) -> set[int]:
        suspects = self._all
        while len(suspects) > 1:
            first, second = _halves(suspects)
            suspects = first if self._is_sound_without(set(first)) else second
        return set(suspects)

    def _worst(self, known: set[int]) -> set[int]:
        """Of the others, the one that gives the largest norm when the batch is filled with it."""
        suspects = [each for each in self._all if each not in known]
        while len(suspects) > 1:
            norms = [(self._norm_with_only(each), each) for each in _halves(suspects)]
            norm, suspects = max(norms)
            if norm < self._bound:
                return set()
        return set(suspects)

    def _norm_with_only(self, kept: list[int]) -> float:
        others = sorted(set(self._all).difference(kept))
        norm = self._norm(dict(zip(others, itertools.cycle(kept))))
        return math.inf if math.isnan(norm) else norm

    def _confirmed(self, suspects: set[int]) -> set[int]:
        if not all(self._is_sound_without(suspects, backwards=each) for each in (False, True)):
            return set()
        guilty = {each for each in suspects if not self._is_sound_without(suspects, back=each)}
        return guilty if guilty == suspects or self._is_sound_without(guilty) else set()

    def _is_sound_without(
        self, marks: set[int], *, backwards: bool = False, back: int | None = None
    ) -> bool:
        """`back` is left in after all, and stands in for no other."""
        donors = itertools.cycle(sorted(set(self._all) - marks, reverse=backwards))
        return self._norm(dict(zip(sorted(marks - {back}), donors, strict=False))) < self._bound

    def _norm(self, donors: dict[int, int]) -> float:
        return gradient_norm(self._step, self._deadline, self._layout.replacing(donors))


def _halves(marks: list[int]) -> tuple[list[int], list[int]]:
    return marks[: len(marks) // 2], marks[len(marks) // 2 :]
