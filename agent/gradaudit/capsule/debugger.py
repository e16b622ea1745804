"""`replay --pdb`: stopping at the operation that fails."""

import math
import pdb
import re
import sys
from typing import Any

from torch import Tensor

from gradaudit import sites
from gradaudit.deadline import Deadline
from gradaudit.diagnose.origins import search
from gradaudit.diagnose.origins.origin import Origin
from gradaudit.diagnose.origins.step import Step
from gradaudit.torch_internals.kernels import op_facts


def stop_at(wanted: Origin, step: Step) -> None:
    def stop(found: Origin) -> None:
        if found.signature == wanted.signature:
            operands = _operands(*found.call[:2]) if found.call else {}
            _debug(sites.user_line(found.place.stack), operands)

    search.trace(step, Deadline(math.inf), on_origin=stop)


def stop_before(op: Any, args: Any) -> None:
    """For an operation that is replayed alone, and so has no line."""
    _debug(None, _operands(op, args))


def _operands(op: Any, args: Any) -> dict[str, Any]:
    names = (each.name for each in op_facts(op).arguments)
    return {
        re.sub("^self$", "input", name): value for name, value in zip(names, args, strict=False)
    }


def _debug(line: sites.Line | None, operands: dict[str, Tensor]) -> None:
    """Stop in the line's own frame if it is running, else in one made to look like it."""
    debugger = pdb.Pdb(stdout=sys.__stdout__, nosigint=True)
    debugger.message(f"Stopped at the op. `operands` holds: {', '.join(operands) or 'nothing'}.")

    def interact() -> None:
        frame = next(
            (each for each in sites.frames() if line and sites.line_of(each) == line),
            sys._getframe(1),
        )
        frame.f_globals["operands"] = operands
        debugger.reset()
        debugger.interaction(frame, None)

    file, number = (line.file, line.number) if line else ("<operation>", 1)
    exec(
        compile("\n" * (number - 1) + "interact()", file, "exec"),
        {"interact": interact, **operands},
    )
