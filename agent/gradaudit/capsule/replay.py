"""`gradaudit replay`: run a capsule's step again and say whether its fault is still there."""

import math
import pdb
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gradaudit import nested, sites
from gradaudit.capsule.loading import Capsule, CapsuleError
from gradaudit.host import loop_patches
from gradaudit.host.deadline import Deadline
from gradaudit.origins import hints, search
from gradaudit.origins.search import Diagnosis
from gradaudit.origins.step import Step
from gradaudit.origins.taint import Origin
from gradaudit.torch_internals.kernels import op_facts
from gradaudit.values import is_finite
from gradaudit.watch.tape import OP

REPRODUCED, GONE, CANNOT_REPLAY = 0, 3, 4


class ReplayResult(NamedTuple):
    status: int
    message: str


def replay_capsule(path: Path, *, debug: bool) -> ReplayResult:
    """It imports the script that the capsule names, and runs the model's code."""
    try:
        capsule = Capsule(path)
    except CapsuleError as error:
        return ReplayResult(CANNOT_REPLAY, f"cannot replay: {error}")
    loop_patches.install()
    try:
        step = capsule.step()
        diagnosis = search.diagnose(step, Deadline(math.inf), judge_clean=False)
    except Exception as error:  # The user's code has run, and may have raised anything.
        reason = (
            str(error) if isinstance(error, CapsuleError) else f"{type(error).__name__}: {error}"
        )
        return _replay_operation(capsule, reason, debug)
    if diagnosis.clean:
        return ReplayResult(GONE, f"gone: step {capsule.contents['step_number']} is finite now")
    if diagnosis.origin is None and not diagnosis.parameters:
        return _replay_operation(capsule, " ".join(diagnosis.notes).rstrip("."), debug)
    if capsule.edited_lines:
        return ReplayResult(
            CANNOT_REPLAY,
            "cannot replay the edit: the training loop's own lines are held as recorded"
            f" operations, and the script no longer has `{capsule.edited_lines[0]}`",
        )
    if debug and diagnosis.origin is not None:
        _stop_at(diagnosis.origin, step)
    return ReplayResult(REPRODUCED, _describe(diagnosis, step))


def _describe(diagnosis: Diagnosis, step: Step) -> str:
    found = diagnosis.origin
    if found is None:
        return f"reproduced: the gradient of {diagnosis.parameters[0]} is not finite"
    hint = hints.explain(found, loss_is_finite=False)
    lines = [f"reproduced: {hint.summary}"]
    if line := sites.user_line(found.place.stack):
        module = "" if not found.place.module else f" in {found.place.module}"
        lines.append(f"{found.op}{module} at {line.file}:{line.number}")
    if any(entry.kind == OP for entry in step.entries):
        lines.append("Modules and loss functions ran their current code; the loop ran as recorded.")
    return "\n".join(lines)


def _replay_operation(capsule: Capsule, reason: str, debug: bool) -> ReplayResult:
    try:
        operation = capsule.operation()
        if operation is None:
            return ReplayResult(CANNOT_REPLAY, f"cannot replay: {reason}")
        op, args, kwargs = operation
        if debug:
            _debug(None, _operands(op, args))
        finite = all(map(is_finite, nested.find(op(*args, **kwargs))))
    except (RuntimeError, AttributeError, LookupError, TypeError) as error:
        return ReplayResult(CANNOT_REPLAY, f"cannot replay: {reason}; nor the op alone: {error}")
    only = (
        f"Only the op {op} was replayed, on its saved operands, so an edit has no effect: {reason}"
    )
    if finite:
        return ReplayResult(CANNOT_REPLAY, f"cannot replay: the op alone is finite here\n{only}")
    return ReplayResult(REPRODUCED, f"reproduced: {capsule.contents['summary']}\n{only}")


def _stop_at(wanted: Origin, step: Step) -> None:
    def stop(found: Origin) -> None:
        if found.signature == wanted.signature:
            operands = _operands(*found.call[:2]) if found.call else {}
            _debug(sites.user_line(found.place.stack), operands)

    search.trace(step, Deadline(math.inf), on_origin=stop)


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
