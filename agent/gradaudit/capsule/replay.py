"""`gradaudit replay`: run a capsule's step again and say whether its fault is still there."""

import ast
import math
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gradaudit import sites
from gradaudit.capsule import debugger
from gradaudit.capsule.code.edits import Coverage, Edit
from gradaudit.capsule.code.importing import CallLog, importing_from
from gradaudit.capsule.code.outline import DEFAULT
from gradaudit.capsule.errors import (
    CANNOT_HOLD,
    CANNOT_REPLAY,
    GONE,
    REPRODUCED,
    CapsuleError,
    NotInCapsule,
)
from gradaudit.capsule.file_guard import files_guarded
from gradaudit.capsule.folder import CapsuleFolder
from gradaudit.capsule.loading import Capsule
from gradaudit.capsule.overrides import apply_overrides, name_of
from gradaudit.capsule.peers import absent_peers
from gradaudit.capsule.wording import is_calm, listed, step_name
from gradaudit.deadline import Deadline
from gradaudit.diagnose.origins import hints, search
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.diagnose.origins.step import Spiked, Step
from gradaudit.diagnose.origins.trials import TrialFailed, gradient_norm
from gradaudit.record.entries import BACKWARD
from gradaudit.startup import patches
from gradaudit.tensors import nested
from gradaudit.tensors.values import is_finite

_FAILS_TO_LOAD = re.compile("cannot be loaded|ImportError|ModuleNotFoundError|SyntaxError")
_NO_ORIGIN_IN_THE_JOB = {
    "not_reproduced": "the fault did not recur in the job's own replay either",
    "compiled_only": "the fault shows only in compiled code, and a replay runs in eager mode",
}
_OLD_SUMMARIES = {
    "did not recur when the step ran again": "not_reproduced",
    "not finite when compiled": "compiled_only",
    "the gradient was not finite before it was reduced": "inconclusive",
    "the loss was not finite": "inconclusive",
}


class ReplayResult(NamedTuple):
    status: int
    message: str


def replay_capsule(
    path: Path,
    *,
    debug: bool,
    code: Path | None = None,
    overrides: Mapping[str, str] | None = None,
    other_form: Callable[[], str] = lambda: "gradaudit replay ID -- COMMAND",
) -> ReplayResult:
    """It imports the script that the capsule names, and runs the model's code.

    That is the code under `code`; else of the current folder, if the script is there; else, for
    the user's own job, where that had it. `overrides` gives attributes other values, as in
    `{"pool.eps": "1e-6"}`. `other_form` gives the command to offer where this one falls short.
    """
    try:
        capsule = Capsule(path, code)
    except CapsuleError as error:
        return ReplayResult(CANNOT_REPLAY, f"cannot replay: {error}")
    if folder := CapsuleFolder.holding(path):
        folder.note_replayed(path.stem)
    patches.install(automatic=False)
    modules = capsule.record["modules"] if capsule.record else ()
    place = capsule.contents.get("place_in_the_world")
    with absent_peers(place), files_guarded(), importing_from(capsule.checkout, modules):
        trial = _Trial(capsule, overrides or {}, debug)
        result = trial.judge()
    partial = result.status == CANNOT_REPLAY or trial.ran_the_op_alone
    if partial and capsule.contents.get("start"):
        return result._replace(
            message=f"{result.message}\nTo have your script run it: {other_form()}"
        )
    return result


class _Trial:
    """One replay. It says "gone" or "reproduced" only where no other explanation is left."""

    def __init__(self, capsule: Capsule, overrides: Mapping[str, str], debug: bool) -> None:
        self._capsule = capsule
        self._overrides = overrides
        self._debug = debug
        self._calls = CallLog()
        self._overridden = self.ran_the_op_alone = False
        # Why finite gradients would not mean that the step works.
        self._hollow = ""
        self._step_name = step_name(capsule.contents)

    def judge(self) -> ReplayResult:
        capsule = self._capsule
        try:
            step = capsule.step()
            self._overridden = apply_overrides(step, self._overrides)
            if spike := capsule.contents.get("spike"):
                return self._judge_spike(step, Spiked(*spike))
            with self._calls:
                diagnosis = self._diagnose(step)
        except NotInCapsule as error:
            return self._operation_alone(str(error))
        except (CapsuleError, TrialFailed) as error:
            return self._cannot_run(str(error))
        except (Exception, SystemExit) as error:  # The user's code has run.
            return self._cannot_run(capsule.scripts.describe(error))
        if not diagnosis.clean and diagnosis.origin is None and not diagnosis.parameters:
            return self._cannot_run(self._why_it_stopped(diagnosis))
        coverage = capsule.edits.coverage(
            self._calls.called, capsule.scripts.skipped_lines, capsule.overruled
        )
        coverage.untested = [each for each in coverage.untested if not self._stands_in(each)]
        if diagnosis.clean:
            return self._finite(coverage)
        if self._debug and diagnosis.origin is not None:
            debugger.stop_at(diagnosis.origin, step)
        return self._still_failing(diagnosis, step, coverage)

    # The verdicts

    def _judge_spike(self, step: Step, spiked: Spiked) -> ReplayResult:
        capsule, usual = self._capsule, spiked.usual
        step.spiked = spiked
        with self._calls:
            norm = gradient_norm(step, Deadline(math.inf))
        coverage = capsule.edits.coverage(
            self._calls.called, capsule.scripts.skipped_lines, capsule.overruled
        )
        untested = [each for each in coverage.untested if not self._stands_in(each)]
        facts = f"{spiked.what} in {self._step_name} is {norm:.3g}, and usually {usual:.3g}"
        if is_calm(spiked, norm):
            if capsule.edits.known and not coverage.tested and not self._overridden:
                return self._result(CANNOT_REPLAY, f"cannot judge: {facts}, with no code changed")
            return self._result(GONE, f"gone: {facts}")
        if untested or capsule.edited_lines:
            return self._result(
                CANNOT_REPLAY, f"cannot judge the edit, which a replay does not run: {facts}"
            )
        return self._result(REPRODUCED, f"reproduced: {facts}")

    def _finite(self, coverage: Coverage) -> ReplayResult:
        if doubt := self._doubt_about_finite(coverage):
            return self._result(
                CANNOT_REPLAY, f"cannot judge: {self._step_name} is finite here, but {doubt}"
            )
        lines = [f"gone: {self._step_name} is finite now"]
        if self._overrides:
            values = ", ".join(f"{name}={value}" for name, value in self._overrides.items())
            lines.append(f"That is with {values}, which the job must get too.")
        if left_out := [each for each in coverage.untested if each not in coverage.tested]:
            lines.append(f"Edited too, and not run: {self._list(left_out)}.")
        return self._result(GONE, *lines)

    def _still_failing(self, diagnosis: Diagnosis, step: Step, coverage: Coverage) -> ReplayResult:
        capsule, (summary, *place) = self._capsule, self._describe(diagnosis)
        if capsule.edited_lines:
            return self._result(
                CANNOT_REPLAY,
                "cannot replay the edit: the training loop's own lines are held as recorded"
                f" operations, and the script no longer has `{capsule.edited_lines[0]}`",
            )
        if coverage.untested:
            return self._result(
                CANNOT_REPLAY,
                f"cannot judge the edit of {self._list(coverage.untested)}: a replay starts from"
                " the saved batch, weights and attributes, and does not run that code",
                f"From those, {self._step_name} still fails: {summary}",
                *place,
                self._way_to_try(coverage.untested, step),
            )
        lines = [f"reproduced: {summary}", *place]
        if not capsule.edits.known:
            lines.append(
                "This capsule has no record of the job's code. An edit of `__init__`, of the loop"
                " or of the batch has no effect on it."
            )
        return self._result(REPRODUCED, *lines)

    def _cannot_run(self, reason: str) -> ReplayResult:
        capsule = self._capsule
        # Code that ran in the job, and that loads here, can only fail for what the capsule lacks.
        as_in_the_job = capsule.edits.known and not capsule.edits.all and not self._overrides
        loads = not _FAILS_TO_LOAD.search(reason)
        script = capsule.checkout.script
        no_code = not (script.is_file() and capsule.checkout.may_run(script)) and not self._ran()
        if CANNOT_HOLD in reason or (as_in_the_job and loads) or no_code:
            return self._operation_alone(reason)
        lines = [f"cannot replay: {reason}"]
        absent = re.search(r"'(\w+)' object has no attribute '(\w+)'", reason)
        if absent and absent[1] not in ("Tensor", "NoneType"):
            kind, attribute = absent.groups()
            lines.append(
                f"A replay does not run `__init__`. If that sets {attribute}, give it with"
                f" --set {kind}.{attribute}=VALUE."
            )
        return self._result(CANNOT_REPLAY, *lines)

    def _operation_alone(self, reason: str) -> ReplayResult:
        capsule, self.ran_the_op_alone = self._capsule, True
        if capsule.edits.all or self._overrides:
            what = f"the edit of {self._list(capsule.edits.all)}" if capsule.edits.all else "--set"
            return self._result(
                CANNOT_REPLAY, f"cannot judge {what}: the step cannot run: {reason}"
            )
        try:
            finite = self._operation_is_finite(self._debug)
        except (RuntimeError, AttributeError, LookupError, TypeError) as error:
            return self._result(
                CANNOT_REPLAY, f"cannot replay: {reason}; nor the op alone: {error}"
            )
        if finite is None:
            return self._result(CANNOT_REPLAY, f"cannot replay: {reason}")
        op = capsule.contents["operation"]["op"]
        only = f"Only the op {op} was replayed, on its saved operands, so an edit has no effect"
        only += f": {reason}"
        if finite:
            return ReplayResult(
                CANNOT_REPLAY, f"cannot replay: the op alone is finite here\n{only}"
            )
        return ReplayResult(REPRODUCED, f"reproduced: {capsule.contents['summary']}\n{only}")

    # What they rest on

    def _diagnose(self, step: Step) -> Diagnosis:
        first = search.trace(step, Deadline(math.inf))
        if first.taint or first.replay.failure:
            return search.diagnose(step, Deadline(math.inf), judge_clean=False)
        if first.parameters:
            return Diagnosis(parameters=first.parameters)
        if first.replay.backwards < sum(entry.kind == BACKWARD for entry in step.entries):
            self._hollow = "no gradient flows back from the loss any more"
        elif not all(map(is_finite, first.replay.losses.values())):
            self._hollow = "only in its gradients: the loss is not"
        return Diagnosis(clean=True)

    def _doubt_about_finite(self, coverage: Coverage) -> str:
        """Why the step might be finite here with no fix at all."""
        capsule, contents = self._capsule, self._capsule.contents
        if (verdict := _verdict_in_the_job(contents)) != "reproduced":
            return _NO_ORIGIN_IN_THE_JOB.get(verdict, "the job's own replay found no cause either")
        then = f"{contents['device']} with torch {contents['torch']}"
        now = f"{capsule.device.type} with torch {torch.__version__}"
        machines = f"; the job ran on {then}, and this is {now}" if then != now else ""
        if machines or capsule.device.type != "cpu":
            try:
                if self._operation_is_finite(debug=False):
                    return f"so is the op that failed, on its saved operands{machines}"
            except (RuntimeError, AttributeError, LookupError, TypeError):
                return f"the op that failed cannot be run for comparison{machines}"
        if capsule.edits.known and not coverage.tested and not self._overridden:
            return f"none of the code that ran has changed since the fault{machines}"
        return self._hollow

    def _operation_is_finite(self, debug: bool) -> bool | None:
        if (operation := self._capsule.operation()) is None:
            return None
        op, args, kwargs = operation
        if debug:
            debugger.stop_before(op, args)
        result = op(*args, **kwargs)
        return all(map(is_finite, nested.find(args if result is None else result)))

    def _stands_in(self, edit: Edit) -> bool:
        """Whether `--set` tries what this new default would set."""
        attributes = {name.rpartition(".")[2] for name in self._overrides}
        return edit.part is not None and edit.part.kind == DEFAULT and edit.part.name in attributes

    def _ran(self) -> list[Path]:
        called = (Path(file) for file, _ in sorted(self._calls.called))
        return list(dict.fromkeys([*self._capsule.scripts.files, *filter(Path.is_file, called)]))

    # Wording

    def _result(self, status: int, *lines: str) -> ReplayResult:
        capsule, notes = self._capsule, []
        checkout, files = capsule.checkout, capsule.record["files"] if capsule.record else {}
        if ran := self._ran():
            notes.append(f"Ran {listed(list(map(checkout.show, ran)))} in {checkout.root}.")
        elif status != CANNOT_REPLAY and checkout.script.is_file():
            script = checkout.show(checkout.script)
            notes.append(f"Ran the recorded operations of {script} in {checkout.root}.")
        if packages := sorted(
            {checkout.show(x).partition("/")[0] for x in self._calls.libraries} - {""}
        ):
            notes.append(f"Ran the installed {listed(packages)}.")
        late = [
            checkout.locate(file) for file, facts in files.items() if facts["written_meanwhile"]
        ]
        if late and status != GONE:
            saved = listed([checkout.show(file) for file in late])
            notes.append(f"The job may have run an earlier {saved}, which was saved while it ran.")
        if capsule.lost_hooks:
            notes.append(f"A hook or a wrapper was left out: {capsule.lost_hooks[0]}.")
        return ReplayResult(status, "\n".join((*lines, *notes)))

    def _describe(self, diagnosis: Diagnosis) -> list[str]:
        found = diagnosis.origin
        if found is None:
            names = diagnosis.parameters
            return [f"the gradient of {names[0]} is not finite"]
        lines = [hints.explain(found, loss_is_finite=False).summary]
        if line := sites.user_line(found.place.stack):
            module = "" if not found.place.module else f" in {found.place.module}"
            show = self._capsule.checkout.show
            places = (
                f"{show(x.file)}:{x.number}" for x in dict.fromkeys((found.place.stack[0], line))
            )
            lines.append(f"{found.op or 'first used'}{module} at {', from '.join(places)}")
        return lines

    def _why_it_stopped(self, diagnosis: Diagnosis) -> str:
        reason = " ".join(diagnosis.notes).rstrip(".")
        _, raised, error = reason.partition("it raised ")
        if not raised or self._calls.raised_at is None:
            return error or reason
        file, line = self._calls.raised_at
        return f"{error} ({self._capsule.checkout.show(file)}:{line})"

    def _way_to_try(self, edits: list[Edit], step: Step) -> str:
        for part in (edit.part for edit in edits):
            if part and part.kind == DEFAULT and part.owner and part.owner.owner:
                if name := name_of(step, part.owner.owner.name, part.name):
                    value = shlex.quote(f"{name}={ast.unparse(part.node)}")
                    return f"To try the new value, add --set {value}"
        return "For another value of an attribute, add --set NAME=VALUE."

    def _list(self, edits: list[Edit]) -> str:
        return listed([self._capsule.edits.describe(each) for each in edits])


def _verdict_in_the_job(contents: Mapping[str, Any]) -> str:
    if "verdict" in contents:
        return str(contents["verdict"])
    # Release 0.1 saved only the summary, and had these for a fault with no origin.
    return next(
        (v for words, v in _OLD_SUMMARIES.items() if words in contents["summary"]), "reproduced"
    )
