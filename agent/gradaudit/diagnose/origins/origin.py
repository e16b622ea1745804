"""Where a non-finite value first appeared, and which tensors it has reached."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradaudit import sites
from gradaudit.diagnose.origins.far_values import FarValue
from gradaudit.sites import Place, Stack
from gradaudit_protos.v1.ingest_pb2 import Operand

Signature = tuple[str, str | None, sites.Line | None, str | None, str]


@dataclass(eq=False, slots=True)
class Origin:
    """Where a non-finite value first appeared."""

    phase: str
    op: str | None = None
    place: Place = field(default_factory=Place)
    inside: Stack = ()
    # The input, or the parameter or buffer, that held it from the start.
    argument: str = ""
    tensor: str | None = None
    # An Inf that may be deliberate. The first op that turns it into NaN takes its place.
    deliberate: bool = False
    # An operand came from a collective, whose true result the replay does not have.
    guessed: bool = False
    # Another rank has sent it.
    received: bool = False
    # An operand was computed from such a result, among other things.
    after_guess: bool = False
    only_negative: bool = False
    # It was given the NaN as a Python number, which no tensor of the replay was read into.
    from_a_number: bool = False
    # For a value that the replay started from: where it lay, and the entry that took it in.
    storage: int = 0
    moment: int = 0
    # The infinities that it turned into NaN, which were taken for masks.
    masks: "list[Origin]" = field(default_factory=list)
    # Where an operand got far out of range, if one was.
    far: FarValue | None = None
    # For an origin outside the step: the step in which it was made, by model.
    steps: Mapping[str, int] = field(default_factory=dict)
    order: int = 0
    operands: list[Operand] = field(default_factory=list)
    output: Operand | None = None
    # Each operand's value where the output is first not finite. These never leave the rank.
    at_fault: dict[str, float] = field(default_factory=dict)
    # For each dimension, the first indices at which it is not finite.
    positions: list[list[int]] = field(default_factory=list)
    # The kernel and its arguments, for a capsule.
    call: tuple[Any, Any, Any] | None = None

    @property
    def signature(self) -> Signature:
        line = self.place.stack[0] if self.place.stack else None
        return (self.phase, self.op, line, self.place.module, self.tensor or self.argument)


# Each origin that a tensor's values may come from, with the ops that they passed since.
Taint = dict[Origin, tuple[str, ...]]
