"""Seeing that each call of the loop gets what it got in the job, unless an edit says otherwise."""

import random
import sys
from typing import Any

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.capsule.start import arguments
from gradaudit.capsule.start.arguments import WHOLE
from gradaudit.capsule.start.calls import others_checksum
from gradaudit.capsule.start.code import call_key
from gradaudit.capsule.start.contents import Call, Input, Start
from gradaudit.confirm.account import Account
from gradaudit.confirm.batches import Batches
from gradaudit.confirm.edits import Edits
from gradaudit.confirm.likeness import are_equal, is_the_same_data, may_be_an_edit
from gradaudit.confirm.marks import DRAWN, EDITED, OF_THE_STEP, Mark, Marks, is_the_jobs
from gradaudit.record.held_values import is_plain
from gradaudit.record.random_state import RandomState
from gradaudit.torch_internals.distributed import rank_and_world_size
from gradaudit.torch_internals.tensors import owns_its_memory


class Inputs:
    """A call is known by its name and the text of its line. On a new line, by its operands."""

    def __init__(
        self, start: Start, edits: Edits, batches: Batches, marks: Marks, account: Account
    ) -> None:
        self._calls, self._inputs = start["calls"], start["inputs"]
        self._ranks = start["ranks"]
        self._edits, self._batches, self._marks, self._account = edits, batches, marks, account
        # By their numbers, those that are still to come.
        self._coming = dict(enumerate(self._calls))
        self._user_of = {n: call for call in self._calls for n in call["inputs"].values()}
        self._arrived: set[int] = set()
        # Inputs that a new line was given, on the strength of their shapes.
        self._guessed: set[int] = set()
        self._keys: set[str] = set()
        # The job's values have taken the place of some that the script made.
        self.has_replaced = False

    def find(self, name: str, stack: sites.Stack, args: Any, kwargs: Any) -> int | None:
        """The number of the job's call that this one is, if any."""
        self._keys.add(key := call_key(name, torch.is_grad_enabled(), stack))
        alike = [(number, call) for number, call in self._coming.items() if call["name"] == name]
        found = [each for each in alike if each[1]["key"] == key]
        if not found and alike and self._edits.is_new(stack):
            mode = key.split()[:2]
            moved = (x for x in alike if x[1]["key"].split()[:2] == mode and self._has_moved(x[1]))
            found = [each for each in moved if _has_the_same_values(each[1], args, kwargs)]
        tensors = arguments.by_path(args, kwargs, Tensor) if found else {}
        return next((number for number, call in found[:1] if self._fits(call, tensors)), None)

    def _has_moved(self, call: Call) -> bool:
        return (call["name"] == WHOLE or bool(call["varying"])) and self._edits.is_gone(
            call["line"]
        )

    def _fits(self, call: Call, tensors: dict[str, Tensor]) -> bool:
        """One line may make the same call for several tensors, of which the job recorded some."""
        pairs = ((self._inputs[n]["value"], tensors.get(p)) for p, n in call["inputs"].items())
        fitting = [_is_of_a_kind(*each) for each in pairs]
        return any(fitting) if fitting and call["name"] == WHOLE else all(fitting)

    def give(self, number: int, args: Any, kwargs: Any) -> tuple[Any, Any, set[Mark]]:
        """Return the arguments for this call of the job's, and more marks for its results."""
        call, tensors = self._coming.pop(number), arguments.by_path(args, kwargs, Tensor)
        for path, each in call["inputs"].items():
            if _is_of_a_kind(self._inputs[each]["value"], tensors.get(path)):
                self._give_input(each, tensors[path])
        values = arguments.plain_values(args, kwargs)
        if given := self._varying_values(number, call, values):
            args, kwargs = arguments.with_plain_values(args, kwargs, given)
        if call["random"] is not None:
            _restore(
                call["random"], next((x.device for x in tensors.values() if not x.is_cpu), None)
            )
        if call["generator"] is not None and isinstance(kwargs.get("generator"), torch.Generator):
            kwargs["generator"].set_state(call["generator"].clone())
        marks: set[Mark] = (
            set() if others_checksum(values, call["varying"]) == call["others"] else {EDITED}
        )
        return args, kwargs, marks | set[Mark]([OF_THE_STEP] * call["in_step"])

    def _varying_values(self, number: int, call: Call, values: dict[str, Any]) -> dict[str, Any]:
        """Such as an annealed weight. Where it is as in the first step, it gets the job's."""
        given = {}
        for path, (then, at_first) in call["varying"].items():
            now, key = values.get(path), f"value {number} {path}"
            if repr(now) == repr(then):
                self._account.shown.add(key)
            elif self._batches.changed:
                pass  # Such as a length, which the batch as it is now decides.
            elif repr(now) == repr(at_first):
                given[path] = then
            else:
                reason = f"{call['place']} computed with {now!r} where the job had {then!r}"
                self._account.doubt(reason, key)
        return given

    def _give_input(self, number: int, tensor: Tensor) -> None:
        saved, marks, account = self._inputs[number], self._marks_of(tensor), self._account
        value, name, key = saved["value"], saved["name"], f"input {number}"
        assert value is not None
        self._arrived.add(number)
        if number in self._guessed and number not in marks:
            account.doubt(f"a new line may have been given the wrong tensor for {name}")
        # The job's log lacks the operations that make integers, as a check of the values does.
        if self._marks.is_a_weight(tensor) or (
            OF_THE_STEP in marks and not value.is_floating_point()
        ):
            return
        if are_equal(value, tensor):
            account.shown.update([key] * (number not in self._guessed))
            self._marks.set(tensor, (marks - {EDITED, DRAWN}) | {number})
            return
        edited = EDITED in marks or not self._keys.issuperset(saved["through"])
        if edited and is_the_jobs(marks):
            if number not in self._guessed and not self._follows_from_the_job(saved):
                account.doubt(f"the script made another {name} than the job had", key)
            self._marks.set(tensor, marks | {number, EDITED})
        elif self._is_the_scripts_to_make(number, tensor, marks):
            account.differences.append(name)
            if saved["constant"] is None and not is_the_same_data([value], [tensor]):
                account.doubt(f"the script made another {name} than the job had", key)
            self._marks.set(tensor, {number, EDITED})
        else:
            batches = {~each for each in saved["sources"] if each < 0}
            passed_over = not is_the_jobs(marks) and batches & self._batches.delivered
            # On another number of ranks, a scalar may be a count over all of them, as of tokens.
            a_count = not value.ndim and rank_and_world_size()[1] != self._ranks
            small = value.is_floating_point() and value.numel() < 16
            a_setting = saved["persistent"] or (small and not a_count)
            if EDITED in marks or passed_over or (saved["constant"] and a_setting):
                account.hidden_edits.append(name)
            account.shown.add(f"given {number}")
            self._overwrite(number, tensor)

    def _marks_of(self, tensor: Tensor) -> set[Mark]:
        """A batch may have been moved to its device before any operation was followed."""
        if not (marks := self._marks.of([tensor])):
            for number, tensors in self._batches.changed.items():
                if any(are_equal(each, tensor) for each in tensors):
                    return {~number, EDITED}
        return marks

    def _is_the_scripts_to_make(self, number: int, tensor: Tensor, marks: set[Mark]) -> bool:
        """Whether it is a constant, such as the classes' weights, that an edit has changed."""
        saved = self._inputs[number]
        value, constant = saved["value"], saved["constant"]
        assert value is not None
        if constant is None:  # The fault was in the first step, which the script may well repeat.
            is_a_count = not (value.ndim or value.is_floating_point())
            constant = not (
                self.has_replaced or is_a_count or f"given {number}" in self._account.earlier
            )
        else:
            constant &= saved["persistent"] or EDITED in marks
        plausible = constant and DRAWN not in marks and may_be_an_edit(value, tensor)
        return plausible and self._edits.any()

    def _overwrite(self, number: int, tensor: Tensor) -> None:
        """In its place, so that every other use of it sees the same."""
        value = self._inputs[number]["value"]
        assert value is not None
        fits = tensor.shape == value.shape and 0 not in tensor.stride()
        if fits and owns_its_memory(tensor) and not tensor.is_inference():
            tensor.data.copy_(value)
        else:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = value.to(tensor.device, tensor.dtype, copy=True)
        self._marks.set(tensor, {number})
        self.has_replaced = True

    def guess(self, name: str, args: Any, kwargs: Any) -> None:
        """Give a new line the job's tensors in place of those that the script has made."""
        for path, tensor in arguments.by_path(args, kwargs, Tensor).items():
            marks = self._marks_of(tensor)
            if not is_plain(tensor) or tensor.requires_grad or OF_THE_STEP in marks:
                continue
            alike = {
                number: value
                for number, each in enumerate(self._inputs)
                if (value := each["value"]) is not None and value.shape == tensor.shape
                if _is_of_a_kind(value, tensor)
            }
            if equal := [number for number, value in alike.items() if are_equal(value, tensor)]:
                self._arrived.update(each for each in equal if self._is_out_of_reach(each))
                self._marks.set(tensor, (marks - {EDITED, DRAWN}) | set(equal))
            elif not is_the_jobs(marks):
                self._guess_among(list(alike), tensor, marks, (name, path))

    def _guess_among(
        self, alike: list[int], tensor: Tensor, marks: set[Mark], use: tuple[str, str]
    ) -> None:
        varied = (each for each in alike if not self._inputs[each]["constant"])
        waiting = [x for x in varied if x not in self._guessed and not self._is_accounted_for(x)]
        lost = list(filter(self._is_out_of_reach, waiting))
        if len(lost) > 1:
            used = [
                x
                for x in lost
                if (u := self._user_of[x])["name"] == use[0] and u["inputs"].get(use[1]) == x
            ]
            if not used:
                self._account.doubt("a new line takes tensors that cannot be told apart")
            lost = used or lost
        # One that a new line has made can only be the job's if the line that made that is gone.
        for number in (lost or ([] if EDITED in marks else waiting))[:1]:
            self._guessed.add(number)
            self._arrived.update([number] if lost else [])
            if EDITED in marks:
                self._account.hidden_edits.append(self._inputs[number]["name"])
            self._overwrite(number, tensor)
            return
        if EDITED not in marks and self._guessed.intersection(alike) and tensor.numel() > 1:
            self._account.doubt("a new line takes tensors that cannot be told apart")

    def _is_out_of_reach(self, number: int) -> bool:
        return self._edits.is_gone(self._user_of[number]["line"])

    def _follows_from_the_job(self, saved: Input) -> bool:
        return bool(saved["sources"]) and all(map(self._is_accounted_for, saved["sources"]))

    def _is_accounted_for(self, number: int) -> bool:
        if number < 0:
            return ~number in self._batches.delivered
        saved = self._inputs[number]
        return (
            number in self._arrived or bool(saved["constant"]) or self._follows_from_the_job(saved)
        )

    def settle(self) -> None:
        """Say what the step has not used."""
        account = self._account
        for number, saved in enumerate(self._inputs):
            if saved["required"] and not self._is_accounted_for(number):
                account.doubt(f"the job's {saved['name']} did not arrive", f"input {number}")
        for number, call in enumerate(self._calls):
            key, place = f"call {number}", call["place"]
            if number not in self._coming:
                account.shown.add(key)
            elif call["rare"] and not self._edits.is_gone(call["line"]):
                account.doubt(f"it did not run {place}, which the job ran in that step", key)
            elif call["in_step"]:
                for path, (then, _) in call["varying"].items():
                    reason = f"the {then!r} that the job had at {place} did not arrive"
                    account.doubt(reason, f"value {number} {path}")


def _has_the_same_values(call: Call, args: Any, kwargs: Any) -> bool:
    values = arguments.plain_values(args, kwargs)
    return call["name"] == WHOLE or all(values.get(p) in x for p, x in call["varying"].items())


def _is_of_a_kind(saved: Tensor | None, tensor: Tensor | None) -> bool:
    if saved is None or tensor is None or not is_plain(tensor) or saved.ndim != tensor.ndim:
        return False
    return saved.dtype == tensor.dtype or (saved.is_floating_point() and tensor.is_floating_point())


def _restore(saved: dict[str, Any], device: torch.device | None) -> None:
    torch.set_rng_state(saved["cpu"].clone())
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    if saved["numpy"] and (numpy := sys.modules.get("numpy.random")):
        if type(numpy.get_bit_generator()) is numpy.MT19937:
            numpy.set_state(("MT19937", saved["numpy"][0].tolist(), saved["numpy"][1]))
    device = device or torch.accelerator.current_accelerator(check_available=True)
    if saved["device"] is not None and device is not None:
        more = [(index, state.clone()) for index, state in saved["more_devices"]]
        RandomState(saved["cpu"], saved["device"].clone(), None, None, more).restore_devices(device)
