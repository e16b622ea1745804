"""Parameters that no optimizer holds, while one holds something else in their place.

Leaving a parameter out is a way to freeze it, so that alone says nothing. The sign of a mistake is
an optimizer that steps tensors which get no gradient, or only what another one steps already.
"""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.detectors.stuck_parameter.suspects import Reason
from gradaudit.hooks import built, live
from gradaudit.model.audited import AuditedModel
from gradaudit.torch_internals.tensors import has_plain_values, local_part

# A suspect must stand still for so many updates.
UPDATES = 7

_BUILD_IT_LAST = "Build the optimizer after the last change to the model, from its `parameters()`."
REPLACED = Reason(
    "the optimizer was built before the layer was replaced",
    "An optimizer keeps the tensors that it was given. It still steps the old ones, which the model"
    " no longer uses, and no optimizer has the new ones.",
    _BUILD_IT_LAST,
)
COPIED = Reason(
    "the optimizer was built before the model was copied, cast or sharded",
    "That made new parameters. The optimizer steps the old ones, which get no gradient.",
    _BUILD_IT_LAST,
)
ANOTHER_MODEL = Reason(
    "the optimizer holds another model",
    "No optimizer has these parameters, and nothing that this one steps gets a gradient.",
    "Give the optimizer the `parameters()` of the model that is trained.",
)
UNFROZEN = Reason(
    "the optimizer was built before the layer was unfrozen",
    "It was given only what trained at the time. Setting `requires_grad` adds nothing to it.",
    "Hand the layer over with `optimizer.add_param_group`, or build a new optimizer.",
)
TWICE = Reason(
    "the optimizer holds another model, which has an optimizer already",
    "Two optimizers step the same parameters, and none has this model's.",
    "Give each optimizer the `parameters()` of its own model.",
)


def find(
    optimizer: Optimizer, models: Iterable[AuditedModel], *, model_changed: bool
) -> Iterator[tuple[AuditedModel, dict[str, Tensor], Reason]]:
    own = live.parameters_of(optimizer)
    second = live.repeats_an_older_one(optimizer)
    if not (second or model_changed) and all(each.grad is not None for each in own):
        return
    held = live.optimized_ids()
    for model in models:
        registered = model.network.named_tensors()
        # With no wrapper, a model's audited parameters are only those that an optimizer has.
        named = model.network.parameters if model.backend.wrapper_name else registered
        unheld = {n: each for n, each in named.items() if id(each) not in held and _trains(each)}
        if not unheld:
            continue
        trained = sum(id(each) in held and _trains(each) for each in named.values())
        if second and not trained:
            yield model, unheld, TWICE
            continue
        ids = set(map(id, unheld.values()))
        roots = [root for root in model.network.roots if _has_any(root, ids)]
        inside = {id(each) for root in roots for each in root.parameters()}
        # A layer that is replaced while it trains may keep its last gradient for ever.
        gone = {id(p) for n, p in model.network.parameters.items() if registered.get(n, p) is not p}
        idle = [p for p in own if (p.grad is None or id(p) in gone) and id(p) not in inside]
        if found := _judge(optimizer, unheld, idle, trained):
            # The rest of the model is frozen, and is still the optimizer's.
            in_part = found[1] is COPIED and not inside.isdisjoint(map(id, own))
            yield model, found[0], REPLACED if in_part else found[1]


def frozen(models: Iterable[AuditedModel]) -> dict[AuditedModel, dict[str, Tensor]]:
    """The frozen parameters that no optimizer holds."""
    held, found = live.optimized_ids(), dict[AuditedModel, dict[str, Tensor]]()
    for model in models:
        tensors = model.network.named_tensors().items()
        parameters = ((name, each) for name, each in tensors if isinstance(each, nn.Parameter))
        if left := {n: p for n, p in parameters if not (p.requires_grad or id(p) in held)}:
            found[model] = dict(left)
    return found


def unfrozen(
    were_frozen: dict[AuditedModel, dict[str, Tensor]],
) -> Iterator[tuple[AuditedModel, dict[str, Tensor], Reason]]:
    """Nobody unfreezes a parameter in order to leave it out."""
    for model, parameters in were_frozen.items():
        if thawed := {name: each for name, each in parameters.items() if _trains(each)}:
            held = live.optimized_ids()
            if unheld := {name: each for name, each in thawed.items() if id(each) not in held}:
                yield model, unheld, UNFROZEN


def _judge(
    optimizer: Optimizer, unheld: dict[str, Tensor], idle: list[Tensor], trained: int
) -> tuple[dict[str, Tensor], Reason] | None:
    """`idle` is what the optimizer has outside the model. `trained` counts what does train."""
    moment = built.of(optimizer).moment
    newer = {name: each for name, each in unheld.items() if 0 <= moment < built.of(each).moment}
    if not trained:
        alike = [each.shape for each in idle] == [each.shape for each in unheld.values()]
        if alike and (newer or _dropped(idle)):
            return unheld, COPIED
        stepped = (each for other in live.optimizers() for each in live.parameters_of(other))
        if alike or all(each.grad is None for each in stepped):
            replaced = newer and (not idle or _dropped(idle))
            return (newer, REPLACED) if replaced else (unheld, ANOTHER_MODEL)
    idle = [each for each in idle if each.requires_grad]
    dropped = _dropped(idle)
    if newer and (dropped or (idle and trained > len(newer))):
        return newer, REPLACED
    if dropped and trained > len(unheld) and moment < 0:
        return unheld, REPLACED
    shapes = [each.shape for each in dropped]
    matching = {name: each for name, each in unheld.items() if each.shape in shapes}
    if matching and [each.shape for each in matching.values()] == shapes:
        return matching, REPLACED
    return None


def _trains(tensor: Tensor) -> bool:
    wanted = isinstance(tensor, nn.Parameter) and tensor.requires_grad and tensor.grad is not None
    return wanted and has_plain_values(local_part(tensor))


def _has_any(module: nn.Module, ids: set[int]) -> bool:
    return not ids.isdisjoint(map(id, module.parameters()))


def _dropped(parameters: list[Tensor]) -> list[Tensor]:
    """Those that no module has any more."""
    modules = [m for m in live.modules() if "_parameters" in vars(m)] if parameters else []
    kept = {id(each) for module in modules for each in module.parameters(recurse=False)}
    return [each for each in parameters if id(each) not in kept]
