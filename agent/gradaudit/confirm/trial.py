"""One rank's part of a replay: it gives the script the step, follows that, and ends the job."""

import functools
import math
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from gradaudit import sites
from gradaudit.capsule.errors import REPRODUCED, CapsuleError
from gradaudit.capsule.file_guard import FileGuard
from gradaudit.capsule.reading import read_capsule
from gradaudit.capsule.start.arguments import WHOLE
from gradaudit.capsule.start.contents import Call, Start
from gradaudit.confirm import patches
from gradaudit.confirm.account import Account
from gradaudit.confirm.batches import Batches
from gradaudit.confirm.channel import Channel, Outcome
from gradaudit.confirm.edits import Coverage, Edits
from gradaudit.confirm.inputs import Inputs
from gradaudit.confirm.marks import DRAWN, EDITED, OF_THE_STEP, Mark, Marks, is_the_jobs
from gradaudit.confirm.verdict import Verdict
from gradaudit.confirm.weights import Weights, model_like
from gradaudit.detectors import DETECTORS
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Backward, Detector
from gradaudit.detectors.wrong_gradient.check import Check
from gradaudit.hooks import live, operations
from gradaudit.hooks.events import Finish
from gradaudit.hooks.operations import Facts
from gradaudit.hooks.route import ROUTE
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.startup.attachment import ATTACHMENT
from gradaudit.tensors import nested
from gradaudit.torch_internals.tensors import local_part, storage_key
from gradaudit_protos.checks import DEEP_AUDIT

# A script may update other models first, as a GAN does its critic.
_MOST_UPDATES = 32
# Enough for each check of a gradient that takes several steps.
_CHECKED_UPDATES = 10


class Trial:
    def __init__(self, channel: Channel, files: FileGuard) -> None:
        request = channel.request()
        contents = read_capsule(Path(request.capsule), lazily=True)
        if not contents.get("start"):
            raise CapsuleError(
                "the capsule is from a pipeline or an earlier release, and can only be replayed"
                " without a command"
            )
        self._channel, self._account, self._marks = channel, Account(set(request.shown)), Marks()
        self._start: Start = contents["start"]
        self._edits = edits = Edits(self._start, files.read, channel.request_file.stat().st_mtime)
        self._coverage = Coverage(self._start, edits)
        self._batches = Batches(self._start["batches"], self._marks, self._account)
        self._inputs = Inputs(self._start, edits, self._batches, self._marks, self._account)
        self._weights = Weights(Path(request.capsule).parent, edits, self._account)
        self._verdict = Verdict(contents, self._account, edits)
        self._context: Context | None = None
        self._model: AuditedModel | None = None
        # The job's models that have yet to get their weights.
        self._waiting = dict(enumerate(self._start["models"]))
        self._has_begun = self._in_a_call = self._has_trained_on_it = self._is_over = False
        self._updated: set[int] = set()

    def begin(self) -> None:
        # A script that sets no seed builds the job's frozen weights and data all the same.
        torch.manual_seed(self._start["seed"])
        check, steps = self._start["check"], _MOST_UPDATES
        if self._start["takes_steps"]:
            steps = _CHECKED_UPDATES
        own = {"check": True} if check else {"check": False, "deep_every": 0}
        ATTACHMENT.take_options(self._start["options"] | own | {"steps": steps})
        wanted = (check, DEEP_AUDIT)
        DETECTORS[:] = [x for x in DETECTORS if not issubclass(x, Check) or x.name in wanted]
        DETECTORS.append(functools.partial(_Follower, self))  # type: ignore[arg-type]
        patches.install(self)

    def agent_started(self, context: Context) -> None:
        self._context, context.end_job = context, self._end_after_the_update
        context.recorder.log.budget.in_full = sys.maxsize
        self._coverage.begin()

    # The loop's calls

    def is_listening(self) -> bool:
        thread = ROUTE.thread or threading.main_thread().ident
        return not (self._in_a_call or self._is_over) and threading.get_ident() == thread

    def batch_in_place_of(self, own: Any, iterator: Any) -> Any:
        return self._batches.in_place_of(own, iterator)

    def before_call(self, facts: Facts, target: Any, args: Any, kwargs: Any) -> patches.Prepared:
        stack, marks = sites.current_stack(), set[Mark]([DRAWN] * facts.random)
        number, is_new = (
            self._inputs.find(facts.name, stack, args, kwargs),
            self._edits.is_new(stack),
        )
        if number is not None:
            self._before_the_jobs(self._start["calls"][number], target)
            args, kwargs, more = self._inputs.give(number, args, kwargs)
            marks |= more
        if is_new and self._context is not None:
            self._inputs.guess(facts.name, args, kwargs)
        operands = nested.in_operation((*args, kwargs))
        marks |= self._marks.of(operands) | set[Mark]([EDITED] * is_new)
        if is_new and is_the_jobs(marks) and facts.name == WHOLE and torch.is_grad_enabled():
            self._step_begins()
        written = operations.written(facts, args, kwargs)
        self._in_a_call = number is not None and facts.name == WHOLE

        def finish(result: Any) -> None:
            self._in_a_call = False
            for each in written:
                if not isinstance(
                    each, nn.Parameter
                ):  # A weak reference would keep it from moving.
                    self._marks.note_written(each, marks)
            for each in nested.in_operation(result) if marks else ():
                if not any(each is operand for operand in operands):
                    self._marks.set(each, marks)

        return args, kwargs, finish

    def _before_the_jobs(self, call: Call, target: Any) -> None:
        if call["in_step"]:
            self._step_begins()
        if call["state"] is not None and isinstance(target, nn.Module):
            self._weights.give(call["state"], [target])

    def _step_begins(self) -> None:
        self._has_begun = True
        self._coverage.step_begins()
        if self._waiting and ATTACHMENT.agent is not None:
            ATTACHMENT.agent.discovery.refresh()
            self._give_weights()
            self._note_weights()

    def _give_weights(self) -> None:
        """A model under FSDP is audited only once it is called."""
        assert self._context is not None
        for number, saved in list(self._waiting.items()):
            if (model := model_like(saved, self._context.models)) is not None:
                self._channel.join()
                self._weights.give_model(saved, model.backend)
                del self._waiting[number]
                if number == 0:
                    self._model = model
                    self._verdict.note_start(model)

    def _note_weights(self) -> None:
        models = self._context.models if self._context else ()
        own = (x for each in models for x in (*each.all_parameters, *each.network.gradients()))
        self._marks.of_the_step = {storage_key(local_part(each)) for each in own} - {0}

    def before_scaling(self, args: Any, kwargs: Any) -> Finish:
        """Give the scaler the job's scale. At its first the step would overflow as a routine."""
        scaler, marks = args[0], self._marks.of(nested.in_operation((args[1:], kwargs)))
        if scaler.is_enabled() and (scale := self._start["loss_scale"]) >= 1:
            if scaler.get_scale() != scale and not self._is_over:
                scaler.load_state_dict(scaler.state_dict() | {"scale": scale})

        def finish(result: Any, _error: BaseException | None) -> None:
            for each in nested.in_operation(result):
                self._marks.set(each, marks)

        return finish

    # The step

    def before_forward(self, model: AuditedModel) -> None:
        self._end_if_it_has_recurred()
        trained = self._model if self._verdict.has_measured else None
        if model is trained and model.step > self._verdict.step and not live.count_optimizers():
            self._step_is_over()  # It was made by hand.
        if self._has_begun or not self._start["has_forward"]:
            self._step_begins()

    def before_backward(self, backward: Backward) -> None:
        self._end_if_it_has_recurred()
        marks = self._marks.of(backward.roots)
        has_inputs = any(each["required"] for each in self._start["inputs"])
        self._has_trained_on_it |= is_the_jobs(marks) if has_inputs else OF_THE_STEP in marks

    def after_backward(self, step: MeasuredStep) -> None:
        self._note_weights()
        if step.model is self._model:
            self._verdict.note_measurement(step)
        self._end_if_it_has_recurred()

    def before_update(self, update: AuditedOptimizer) -> None:
        self._end_if_it_has_recurred()
        groups = update.optimizer.param_groups if self._model in update.models else []
        for group, (then, at_first) in zip(groups, self._start["rates"], strict=False):
            if group.get("lr") == at_first != then:
                group["lr"] = then
                self._account.hidden_edits += ["the learning rate"] * (not math.isfinite(then))

    def after_update(self, update: AuditedOptimizer) -> None:
        self._end_if_it_has_recurred()
        self._updated.add(id(update.optimizer))
        trained = self._model.network.names.keys() if self._model else set()
        stepping = (x for x in live.optimizers() if trained & set(map(id, live.parameters_of(x))))
        if self._model in update.models and self._updated.issuperset(map(id, stepping)):
            self._step_is_over()
        assert self._context is not None
        unmet = model_like(self._start["models"][0], self._context.models) in update.models
        if self._model is None and unmet:
            self._end_after_the_update()

    def before_exit(self, error: BaseException | None) -> None:
        self._end_if_it_has_recurred()
        updated = self._is_over or (self._verdict.has_measured and not live.count_optimizers())
        if updated and error is None:
            self._end_after_the_update()
        if self._model or error or not threading.main_thread().is_alive():
            self._end(self._verdict.ended_early(error))

    # Its end

    def fail(self, error: Exception) -> NoReturn:
        traceback.print_exception(error)
        self._channel.give_up(f"internal error: {error!r}")

    def _end_if_it_has_recurred(self) -> None:
        if self._context is not None and self._verdict.faults(self._context):
            self._end(None)

    def _step_is_over(self) -> None:
        """The steps after it are the script's own."""
        if not self._start["takes_steps"]:
            self._end_after_the_update()
        self._settle()

    def _settle(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._inputs.settle()
            self._note_batches()
            self._coverage.settle(self._account)

    def _end_after_the_update(self) -> NoReturn:
        if self._waiting:
            self._account.doubt("the script did not run the job's model as the job did")
        if self._start["has_backward"] and not self._has_trained_on_it:
            self._account.doubt("its backward did not begin from the job's batch")
        self._end(None)

    def _end(self, outcome: Outcome | None) -> NoReturn:
        assert self._context is not None
        self._settle()
        outcome = outcome or self._verdict.outcome(self._context, self._model)
        if outcome.status != REPRODUCED or self._waiting:
            outcome = outcome._replace(shown=())
        self._channel.answer(outcome)

    def _note_batches(self) -> None:
        account, batches, saved = self._account, self._batches, self._start["batches"]
        from_rows = bool(saved) and len(batches.read_again) == len(saved)
        if from_rows or (not self._inputs.has_replaced and not saved):
            self._coverage.batch_is_the_scripts_own()
        if batches.changed:
            self._verdict.changed_batches = list(batches.changed)
            account.notes.append(
                "The batch's rows were read again, and are not as the job had them."
            )
        elif from_rows:
            account.notes.append("The batch's rows were read again, and are as the job had them.")
        elif saved or self._inputs.has_replaced:
            account.notes.append(
                "It ran on the saved batch, so an edit in the making of that does not count."
            )
        if batches.has_other_data or len(batches.delivered) < len(saved):
            account.hidden_edits.append("the batch, since no loader gives the job's rows")


class _Follower(Detector):
    """It comes after all that find faults."""

    def __init__(self, trial: Trial, context: Context) -> None:
        super().__init__(context)
        self._trial = trial
        trial.agent_started(context)

    def before_forward(self, model: AuditedModel) -> None:
        self._trial.before_forward(model)

    def before_backward(self, backward: Backward) -> None:
        self._trial.before_backward(backward)

    def after_backward(self, step: MeasuredStep) -> None:
        self._trial.after_backward(step)

    def before_update(self, update: AuditedOptimizer) -> None:
        self._trial.before_update(update)

    def after_update(self, update: AuditedOptimizer) -> None:
        self._trial.after_update(update)

    def update_left_out(self, update: AuditedOptimizer) -> None:
        self._trial.after_update(update)

    def before_exit(self) -> None:
        self._trial.before_exit(sys.exc_info()[1] or getattr(sys, "last_value", None))

    def switch_off(self, error: Exception) -> None:
        self._trial.fail(error)
