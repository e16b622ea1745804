"""Finding the line that cut a gradient in a step that no deep audit heard."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradaudit import nested
from gradaudit.detecting.context import Context
from gradaudit.detecting.steps import can_replay_alone
from gradaudit.detectors.missing_gradient.cuts import Cut, Cuts
from gradaudit.host.deadline import Deadline
from gradaudit.host.events import Reaction
from gradaudit.host.listener import Listener
from gradaudit.replay.rerun import Replay
from gradaudit.replay.tracer import Tracer
from gradaudit.watch import calls
from gradaudit.watch.model import AuditedModel
from gradaudit.watch.tape import BACKWARD, needed_for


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
        name = calls.name_of(function)
        if name is None or tracer.paused:
            return None
        inputs, written = nested.find((args, kwargs)), calls.written(function, name, args, kwargs)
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
