"""Rebuilding a step from a capsule, with the code as it is now."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit import sites
from gradaudit.capsule.code.checkout import Checkout
from gradaudit.capsule.code.edits import Edits
from gradaudit.capsule.code.outline import Part
from gradaudit.capsule.code.record import checksum_of
from gradaudit.capsule.code.scripts import Scripts
from gradaudit.capsule.decoding import Decoder, Missing
from gradaudit.capsule.errors import NotInCapsule
from gradaudit.capsule.folder import SUFFIX, is_own
from gradaudit.capsule.reading import read_capsule
from gradaudit.diagnose.origins.step import Step
from gradaudit.model.backend import Backend, CopyOf
from gradaudit.model.network import Network, trainable
from gradaudit.record.buffers import SavedTensor
from gradaudit.record.entries import CALL, MODEL, OP, Entry, Slot
from gradaudit.record.module_state import ListedState
from gradaudit.record.random_state import RandomState
from gradaudit.record.scalars import Attribute
from gradaudit.tensors import nested


class RebuiltModel(Backend):
    """It has the hooks of no wrapper, and is only ever replayed."""

    def __init__(
        self, roots: list[Any], parameters: list[Any] | None, wrapper: str, device: torch.device
    ) -> None:
        for root in roots:
            if isinstance(root, Missing):
                root()
        held = trainable(roots[0]) if parameters is None else parameters
        super().__init__(Network(roots, [each for each in held if isinstance(each, Tensor)]))
        self.wrapper_name = wrapper
        self._roots = roots  # The network holds them weakly.
        self._device = device

    def call_locally(self, copy_of: CopyOf, args: Any, kwargs: Any) -> Any:
        moved = nested.replace((args, kwargs), Tensor, lambda each, _: each.to(self._device))
        return super().call_locally(copy_of, *moved)


class Capsule:
    """`code` is the folder whose code is to run, if the user has chosen one."""

    def __init__(self, path: Path, code: Path | None = None) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self.device = accelerator or torch.device("cpu")
        self.contents = self._read(path)
        if self.contents["device"] == "cpu":
            self.device = torch.device("cpu")
        # What the job's code was like. A capsule of release 0.1 does not say.
        self.record = self.contents.get("code")
        self.checkout = Checkout(self.contents["script"], self.record, code, is_own(path))
        self.edits = Edits(self.record, self.checkout)
        self.scripts = Scripts(self.checkout, self.edits, self.record)
        # Recorded lines of the loop that the script no longer has.
        self.edited_lines: list[str] = []
        # Edited defaults of a loss function, in whose place the recorded argument is given.
        self.overruled: list[Part] = []
        self.lost_hooks: list[str] = []
        self._path = path

    def _read(self, path: Path) -> dict[str, Any]:
        contents = read_capsule(path, self._place)
        for part in filter(None, map(contents.get, ("step", "operation", "variables"))):
            for number in part.get("on_device", ()):
                tensor = part["tensors"][number]
                part["tensors"][number] = tensor if tensor is None else tensor.to(self.device)
        return contents

    def _borrow_weights(self) -> None:
        path = self._path.with_name(Path(self.contents["borrows_from"]).name + SUFFIX)
        if not path.is_file():
            raise NotInCapsule(f"its frozen weights are in {path.name}, which is not beside it")
        holder = self._read(path)
        if holder.get("frozen_digest") != self.contents["frozen_digest"] or not holder["step"]:
            raise NotInCapsule(f"{path} does not hold its frozen weights")
        ours, theirs = self.contents["step"], holder["step"]
        for number, source in zip(ours["frozen"], theirs["frozen"], strict=True):
            ours["tensors"][number] = theirs["tensors"][source]

    def _place(self, storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=self.device)

    def operation(self) -> tuple[Any, Any, Any] | None:
        part = self.contents["operation"]
        if part is None:
            return None
        namespace, _, name = part["op"].partition("::")
        name, _, overload = name.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
        args, kwargs = Decoder(part, self.scripts, torch.device("cpu")).decode(part["arguments"])
        return op, args, kwargs

    def step(self) -> Step:
        part = self.contents["step"]
        if part is None or not (part.get("networks") or part.get("models")):
            too_large = "the weights exceed the capsule's size limit (--capsule-mb)"
            raise NotInCapsule(self.contents.get("no_step") or too_large)
        if "borrows_from" in self.contents:
            self._borrow_weights()
        if saved := self.contents.get("variables"):
            self.scripts.variables = Decoder(saved, self.scripts, self.device).decode(
                saved["values"]
            )
        self.scripts.load_if_edited()
        decoder = Decoder(part, self.scripts, self.device)
        networks = [decoder.decode(each) for each in part.get("networks", ())]
        networks = networks or [([decoder.decode(each)], None, "DDP") for each in part["models"]]
        models = [
            RebuiltModel(roots, held, wrapper, self.device) for roots, held, wrapper in networks
        ]
        self.scripts.put_back(decoder.decode(part.get("variables")) or {})
        entries = [_entry(decoder, each, models) for each in part["entries"]]
        for slot, source in decoder.sources.items():
            decoder.decode(["slot", slot]).source = source
        loss = decoder.decode(part["loss"])
        entries = self._with_current_code(decoder, part["entries"], entries, loss)
        self.lost_hooks = decoder.lost_hooks
        for entry in entries:
            entry.stack = tuple(
                line if line.library else line._replace(file=str(self.checkout.locate(line.file)))
                for line in entry.stack
            )
        return Step(entries, models[part["model"]], models, self.device, loss, part["raised"])

    def _with_current_code(
        self, decoder: Decoder, records: list[Any], entries: list[Entry], loss: Slot | None
    ) -> list[Entry]:
        """Call an edited loss function in place of the operations that it used to make."""
        current: list[Entry] = []
        pairs = zip(records, entries, strict=True)
        for _, grouped in itertools.groupby(
            pairs, lambda pair: (pair[0]["inside"] or {}).get("id")
        ):
            group = list(grouped)
            inside, members = group[0][0]["inside"], [entry for _, entry in group]
            call = None
            if inside and self._has_changed(inside):
                used = {slot for each in entries if each not in members for slot in each.inputs}
                call = self._call_of(decoder, inside, members, used | {loss})
            if call is None and not self.edits.known:
                self.edited_lines += [r["source"] for r, e in group if self._is_edited(r, e)]
            current += [call] if call else members
        return current

    def _has_changed(self, inside: Mapping[str, Any]) -> bool:
        if self.edits.known:
            return self.edits.affect([inside["name"]])
        return checksum_of(self.checkout.locate(inside["file"])) not in (0, inside["digest"])

    def _is_edited(self, record: Mapping[str, Any], entry: Entry) -> bool:
        line = sites.user_line(entry.stack)
        if entry.kind != OP or line is None:
            return False
        if not (path := self.checkout.locate(line.file)).is_file():
            return False
        lines = map(str.strip, path.read_text(errors="replace").splitlines())
        return bool(record["source"]) and record["source"] not in lines

    def _call_of(
        self, decoder: Decoder, inside: Mapping[str, Any], members: list[Entry], used: set[Any]
    ) -> Entry | None:
        results: list[Slot | None] = [
            s for each in members for s in each.outputs if s and s in used
        ]
        try:
            function = self.scripts.find_in_file(inside["file"], inside["name"])
        except (LookupError, NotInCapsule):
            return None
        if len(results) != 1 or "self" in inspect.signature(function).parameters:
            return None
        first, arguments = members[0], decoder.decode(inside["arguments"])
        for default in self.edits.changed_defaults(inside["name"]):
            if not self.edits.may_be_passed(default):
                arguments.pop(default.name, None)
            elif default.name in arguments:
                self.overruled.append(default)
        names = [line.function for line in first.stack]
        return Entry(
            CALL,
            function,
            kwargs=arguments,
            inputs=nested.find(arguments, Slot),
            outputs=results,
            stack=first.stack[names.index(inside["name"]) + 1 :] if inside["name"] in names else (),
            grad_enabled=any(each.grad_enabled for each in members),
            autocast=first.autocast,
            random=next(filter(None, (each.random for each in members)), None),
        )


def _entry(decoder: Decoder, record: Mapping[str, Any], models: list[RebuiltModel]) -> Entry:
    decode = decoder.decode
    args, kwargs = decode(record["call"])
    random = decode(record["random"])
    is_model = record["kind"] == MODEL
    buffers = [
        SavedTensor(m, name, value, value, 0) for m, name, value in decode(record["buffers"])
    ]
    entry = Entry(
        record["kind"],
        models[record["target"]] if is_model else decode(record["target"]),
        args,
        kwargs,
        inputs=decode(record["inputs"]),
        outputs=decode(record["outputs"]),
        stack=tuple(sites.Line(*each) for each in decode(record["stack"])),
        grad_enabled=record["grad_enabled"],
        autocast=decode(record["autocast"]),
        random=random and RandomState(*random),
        generator_state=decode(record["generator_state"]),
        states=[ListedState(buffers, [Attribute(*each) for each in decode(record["attributes"])])],
        number=record["number"],
        training=record["training"],
        contains_backward=record["contains_backward"],
    )
    if is_model and record["method"]:
        entry.forward = _once(entry.target.network.roots[0], record["method"])
    return entry


def _once(root: nn.Module, method: str) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        del vars(root)["forward"]
        return getattr(root, method)(*args, **kwargs)

    return forward
