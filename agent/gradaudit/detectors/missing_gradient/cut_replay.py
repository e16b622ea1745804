"""Finding the line that cut a gradient in a step that no deep audit followed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradaudit.deadline import Deadline
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.steps import can_replay_alone
from gradaudit.detectors.missing_gradient.cuts import Cut, Cuts
from gradaudit.diagnose.replay.rerun import Replay
from gradaudit.diagnose.replay.tracer import Tracer
from gradaudit.hooks import operations
from gradaudit.hooks.route import handle
from gradaudit.model.audited import AuditedModel
from gradaudit.record.entries import BACKWARD, needed_for
from gradaudit.tensors import nested


def replay_for_cut(context: Context, model: AuditedModel, missing: Sequence[Tensor]) -> Cut | None:
    entries = context.record.entries
    if not entries or entries[-1].kind != BACKWARD:
        return None
    *forward, backward = needed_for(entries, entries[-1:])
    if not can_replay_alone(forward):
        return None
    deadline = Deadline(context.options.diagnose_seconds)
    tracer = Tracer(deadline)
    backends = [each.backend for each in context.models]
    replay = Replay(forward, backends, model.backend.device, deadline, tracer, for_an_error=False)
    real = {id(replay.tensors.of(each)): each for each in missing}
    cuts = Cuts([replay.tensors.of(each) for each in missing], lambda: tracer.position().place)

    def look_at_loss() -> None:
        cuts.note_backward([replay.values[s] for s in backward.inputs if s in replay.values])

    with _Following(cuts, tracer):
        replay.run(backward.inputs, look_at_loss)
    cut = next(iter(cuts.found()), None)
    return cut and cut._replace(parameters=[real[id(each)] for each in cut.parameters])


class _Following(TorchFunctionMode):
    def __init__(self, cuts: Cuts, tracer: Tracer) -> None:
        super().__init__()
        self._cuts, self._tracer = cuts, tracer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if (facts := operations.facts_of(func)) and not self._tracer.paused:
            handle(self._note, facts, args, kwargs, result)
        return result

    def _note(self, facts: operations.Facts, args: Any, kwargs: Any, result: Any) -> None:
        outputs = nested.find(result) or operations.written(facts, args, kwargs)
        self._cuts.note(facts.name, args, nested.find((args, kwargs)), outputs, result)
