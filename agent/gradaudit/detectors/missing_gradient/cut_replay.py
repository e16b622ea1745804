"""Finding the line that cut a gradient in a step that no deep audit heard."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradaudit.deadline import Deadline
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.steps import can_replay_alone
from gradaudit.detectors.missing_gradient.cuts import Cut, Cuts
from gradaudit.diagnose.replay.rerun import Replay
from gradaudit.diagnose.replay.tracer import Tracer
from gradaudit.hooks import operations
from gradaudit.hooks.events import Reaction
from gradaudit.hooks.function_mode import Listener
from gradaudit.model.audited import AuditedModel
from gradaudit.record.tape import BACKWARD, needed_for
from gradaudit.tensors import nested


def replay_for_cut(context: Context, model: AuditedModel, missing: Sequence[Tensor]) -> Cut | None:
    entries = context.recorder.tape.entries
    if not entries or entries[-1].kind != BACKWARD:
        return None
    *forward, backward = needed_for(entries, entries[-1:])
    if not can_replay_alone(forward):
        return None
    deadline = Deadline(context.options.diagnose_seconds)
    tracer = Tracer(deadline)
    backends = [each.backend for each in context.models]
    replay = Replay(forward, backends, model.backend.device, deadline, tracer)
    real = {id(replay.sandbox.stand_in(each)): each for each in missing}
    cuts = Cuts(
        [replay.sandbox.stand_in(each) for each in missing], lambda: tracer.position().place
    )

    def heard(function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        name = operations.name_of(function)
        if name is None or tracer.paused:
            return None
        inputs, written = (
            nested.find((args, kwargs)),
            operations.written(function, name, args, kwargs),
        )
        return lambda result, _: cuts.note(
            name, args, inputs, nested.find(result) or written, result
        )

    def look_at_loss() -> None:
        cuts.note_backward([replay.values[s] for s in backward.inputs if s in replay.values])

    listener = Listener(heard)
    listener.switch(True)
    try:
        replay.run(backward.inputs, look_at_loss)
    finally:
        listener.switch(False)
    cut = next(iter(cuts.found()), None)
    return cut and cut._replace(parameters=[real[id(each)] for each in cut.parameters])
