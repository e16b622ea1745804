"""What each of the loop's tensors stems from."""

from collections.abc import Iterable, Set

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gradaudit.torch_internals.tensors import base_of, local_part, storage_key

# A number stands for that input of the job's, and `~n` for its batch n.
Mark = int | str
# An edit has had a part in it, a random draw, and the step itself, with its weights or gradients.
EDITED, DRAWN, OF_THE_STEP = "edited", "drawn", "of the step"


class Marks:
    def __init__(self) -> None:
        self._marks = WeakTensorKeyDictionary()
        # The storages of the models' weights and gradients.
        self.of_the_step: Set[int] = set()

    def of(self, tensors: Iterable[Tensor]) -> set[Mark]:
        """A view also has what has been written into its base."""
        own = [x for each in tensors for x in (each, base_of(each)) if x is not None]
        marks: set[Mark] = {mark for each in own for mark in self._marks.get(each, ())}
        return marks | {OF_THE_STEP} if any(map(self.is_a_weight, own)) else marks

    def is_a_weight(self, tensor: Tensor) -> bool:
        """Or a gradient, or a view of either."""
        return storage_key(local_part(tensor)) in self.of_the_step

    def set(self, tensor: Tensor, marks: Set[Mark]) -> None:
        self._marks[tensor] = frozenset(marks)

    def note_written(self, tensor: Tensor, marks: Set[Mark]) -> None:
        for each in (tensor, base_of(tensor)):
            if each is not None:
                self.set(each, self.of([each]) | marks)


def is_the_jobs(marks: Iterable[Mark]) -> bool:
    return any(isinstance(each, int) for each in marks)
