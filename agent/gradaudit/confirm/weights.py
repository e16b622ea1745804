"""Giving the script's modules the job's weights, buffers and numbers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from gradaudit.capsule.folder import shards_in
from gradaudit.capsule.start.code import checksum
from gradaudit.capsule.start.contents import Digest, SavedModel, SavedWeight, State
from gradaudit.capsule.start.pieces import Held, Piece, named_modules, tensors_of
from gradaudit.capsule.start.state import NUMBERS, digest_of, variables_of
from gradaudit.confirm.account import Account
from gradaudit.confirm.edits import Edits
from gradaudit.confirm.likeness import are_equal, may_be_an_edit
from gradaudit.model.audited import AuditedModel
from gradaudit.model.backend import Backend
from gradaudit.tensors.checksums import bit_sum, in_memory_order
from gradaudit.tensors.values import is_finite
from gradaudit.torch_internals.fsdp import is_sharded


def model_like(saved: SavedModel, models: Iterable[AuditedModel]) -> AuditedModel | None:
    """The one that has most of its trained parameters, by their names and then their shapes."""
    wanted = {(name, *x) for name, x in saved["trained"].items()}

    def likeness(model: AuditedModel) -> tuple[int, int]:
        own = {(name, *each.shape) for name, each in model.network.parameters.items()}
        return len(own & wanted), len(model.network.parameters.keys() & saved["trained"].keys())

    scores = {each: likeness(each) for each in models}
    best = [each for each, score in scores.items() if score == max(scores.values()) > (0, 0)]
    return best[min(saved["twins"], len(best) - 1)] if best else None


class Weights:
    def __init__(self, folder: Path, edits: Edits, account: Account) -> None:
        """The ranks' shards lie in `folder`."""
        self._folder, self._edits, self._account = folder, edits, account

    def give_model(self, saved: SavedModel, backend: Backend) -> None:
        # After an evaluation, FSDP's root still has whole weights that it would not gather anew.
        for module in filter(is_sharded, backend.network.modules()):
            module.reshard()  # type: ignore[operator]
        files = shards_in(self._folder, saved["shards"])
        shards = [torch.load(each, "cpu", weights_only=True, mmap=True) for each in files]
        absent = f"some rank's shard of them is not in {self._folder}"
        lacks = f"the capsule lacks the weights: {saved['lacks'] or absent}"
        self.give(saved["state"], backend.network.roots, backend, shards, lacks)

    def give(
        self,
        state: State,
        roots: Sequence[nn.Module],
        backend: Backend | None = None,
        shards: Sequence[dict[str, tuple[Tensor, list[int], list[int]]]] = (),
        lacks: str = "",
    ) -> None:
        modules = named_modules(roots)
        own, reasons = tensors_of(modules, backend), []
        shapes = {name: each.piece.shape for name, each in own.items()}
        parameters = ((n, x) for n, x in state["tensors"].items() if x["is_parameter"])
        fits = all(shapes.get(name) == each["shape"] for name, each in parameters)
        for name, saved in state["tensors"].items():
            held, value = own.get(name), saved["value"]
            if fits and value is not None and not (saved["is_parameter"] or saved["constant"]):
                held = _resized(modules, name, held, value)
            if held is None or held.piece.shape != saved["shape"]:
                self._note_unfit(name, saved, held)
            elif saved["digest"] is not None:
                if not self._has_the_same(name, saved, saved["digest"], held.piece):
                    reasons.append(
                        f"{name} is not what the job had, and the capsule does not hold it"
                    )
            elif value is not None:
                self._give_value(name, saved, value, held.piece)
            elif not _fill(held.piece, (Piece(*each[name]) for each in shards if name in each)):
                reasons.append(lacks)
        if reasons:  # A replay that reproduces the fault shows that these weights will do.
            totals = [int(bit_sum(in_memory_order(each.piece.values))) for each in own.values()]
            self._account.doubt(reasons[0], f"weights {checksum(totals)}")
        self._give_numbers(state, modules)

    def _note_unfit(self, name: str, saved: SavedWeight, held: Held | None) -> None:
        if saved["is_parameter"] or saved["constant"] is False:
            how = "has no" if held is None else "has another shape of"
            self._account.doubt(f"the model {how} {name}, so the job's could not be given to it")
        else:
            self._account.differences.append(name)

    def _give_value(self, name: str, saved: SavedWeight, value: Tensor, piece: Piece) -> None:
        wanted = piece._replace(values=piece.values.clone())
        if not _fill(wanted, [Piece.whole(value)]):
            self._account.doubt(f"{name} is sharded in a way that it cannot be given")
        elif are_equal(wanted.values, piece.values):
            return
        elif saved["constant"] is not False and self._is_an_edit(saved, wanted, piece):
            self._account.differences.append(name)
        elif saved["trained"] and not is_finite(wanted.values):  # The update has poisoned it.
            piece.values.copy_(wanted.values.where(wanted.values.isfinite(), piece.values))
        else:
            piece.values.copy_(wanted.values)

    def _is_an_edit(self, saved: SavedWeight, wanted: Piece, piece: Piece) -> bool:
        """Frozen weights that differ are another checkpoint's."""
        loaded = saved["is_parameter"] and saved["constant"] and len(wanted.values.unique()) > 4
        return not loaded and may_be_an_edit(wanted.values, piece.values) and self._edits.any()

    def _has_the_same(self, name: str, saved: SavedWeight, digest: Digest, piece: Piece) -> bool:
        """On another number of ranks or in another dtype, only some values can be compared."""
        values, start = piece.values, piece.start or 0
        inside = (digest["places"] >= start) & (digest["places"] < start + values.numel())
        inside &= piece.start is not None
        then = digest["values"][inside]
        now = values.take((digest["places"][inside] - start).to(values.device)).cpu()
        if digest["dtype"] != str(values.dtype):
            same = torch.allclose(then.double(), now.double(), rtol=2**-7, atol=1e-6)
        else:
            alike = (digest["offsets"], digest["sizes"]) == (piece.offsets, list(values.shape))
            summed = alike and digest["total"] is not None
            same = are_equal(then, now) and (
                not summed or digest_of(piece)["total"] == digest["total"]
            )
        if not (same or saved["is_parameter"]) and may_be_an_edit(then, now) and self._edits.any():
            self._account.differences.append(name)
            return True
        return same

    def _give_numbers(self, state: State, modules: dict[nn.Module, str]) -> None:
        by_prefix = {prefix: module for module, prefix in reversed(modules.items())}
        for path, (value, varies) in state["numbers"].items():
            prefix, dot, name = path.rpartition(".")
            if (module := by_prefix.get(prefix + dot)) is None:
                continue
            now = vars(module).get(name)
            if varies and type(now) in (*NUMBERS, type(None)):
                vars(module)[name] = value
            elif type(now) in NUMBERS and repr(now) != repr(value) and name != "training":
                self._account.differences += [f"{path} = {now!r}"] * (not name.startswith("_"))
        variables = variables_of(modules) if state["variables"] else {}
        for name in state["variables"].keys() & variables.keys():
            variables[name].write(state["variables"][name])


def _resized(
    modules: dict[nn.Module, str], name: str, held: Held | None, value: Tensor
) -> Held | None:
    """State that a forward makes, or that grows, need not be there yet."""
    if held is not None and (held.piece.shape == list(value.shape) or not held.piece.is_whole):
        return held
    prefix, dot, attribute = name.rpartition(".")
    for module in (each for each, own in modules.items() if own == prefix + dot):
        device = next((each.device for each in (*module.parameters(), *module.buffers())), "cpu")
        tensor = value.to(held.tensor.device if held else device, copy=True)
        setattr(module, attribute, tensor)
        return Held(module, attribute, tensor, Piece.whole(tensor))
    return held


def _fill(piece: Piece, sources: Iterable[Piece] | Iterator[Piece]) -> bool:
    """Return whether they cover it. Replicas have saved the same pieces."""
    distinct = {tuple(each.offsets): each for each in sources}
    return sum(map(piece.fill_from, distinct.values())) >= math.prod(piece.values.shape)
