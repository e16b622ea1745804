"""Choosing the part of the log that a diagnosis must replay."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

from gradaudit import torch_internals
from gradaudit.deadline import Deadline
from gradaudit.detectors.base.context import Context
from gradaudit.diagnose.origins.step import Step
from gradaudit.diagnose.replay.exchange import Exchange
from gradaudit.model.audited import AuditedModel
from gradaudit.model.backend import Backend
from gradaudit.record.entries import BACKWARD, SCALE, Entry, is_whole, needed_for

# A mesh's ranks have just met. One that has not joined a replay by then has seen no fault.
PEERS_SECONDS = 3.0


def step_behind_gradient(
    context: Context, model: AuditedModel, follows_a_fault: bool
) -> Step | str:
    """Every backward since the model's last reduction, or the reason why there is no replay."""
    if not torch_internals.has(torch_internals.REPLAY):
        return "This release of torch lacks what a replay needs."
    if model.backend.in_graph:
        return "The step ran as a CUDA graph, so no line is known. Run it without the graph."
    if model.backend.updates_in_backward:
        return "The optimizer runs inside backward, so the step's weights are gone."
    entries = context.record.entries
    first = context.record.unreduced.get(model)
    ends = [e for e in entries if e.kind == BACKWARD or e.contains_backward]
    if not ends and (step := _step_behind_assigned_gradient(context, model)):
        return step
    if first is None and not model.backend.wrapper_name and ends:
        first = ends[-1].number  # Its parameters were used where no call of it showed.
    ends = [entry for entry in ends if first is not None and entry.number >= first]
    whole = [end for end in ends if is_whole(needed_for(entries, [end]))]
    if not whole:
        return why_no_replay(context, [])
    step = step_of(context, model, needed_for(entries, whole))
    if len(whole) < len(ends) or entries[0].number > (first or 0):
        step.doubts.append("the first micro-batches are no longer on record")
    if sum(entry.kind == BACKWARD for entry in step.entries) > 1:
        step.doubts.append("it leaves out the sum over micro-batches")
    if model.backend.values_cross_ranks:
        step.doubts.append("the value may have come from another rank")
    if follows_a_fault:
        step.doubts.append("the step before was not finite either")
    if any(entry.kind == SCALE for entry in step.entries) and not loss_was_bad(step.entries):
        step.doubts.append("it ran at another loss scale")
    return step


@contextmanager
def replaying_together(
    context: Context, model: AuditedModel, deadline: Deadline, fault: str, patience: float = inf
) -> Iterator[Exchange | None]:
    """None where forward has no collective that a replay needs."""
    if (group := model.backend.replay_group) is None:
        yield None
        return
    key = f"{context.reporter.rank.attempt_id}/{model.key}/{model.round}/{fault}"
    exchange = Exchange(group, key, deadline, patience)
    try:
        yield exchange
    finally:
        exchange.leave()


def _step_behind_assigned_gradient(context: Context, model: AuditedModel) -> Step | None:
    """With no backward, the script has set `.grad` itself, as from `torch.autograd.grad`."""
    log = context.recorder.log
    for name in model.bad_gradients():
        gradient = model.network.parameters[name].grad
        slot = None if gradient is None else log.slots.producer_of(gradient)
        entries = needed_for(log.entries, [e for e in log.entries if slot and slot in e.outputs])
        if can_replay_alone(entries):
            step = step_of(context, model, entries)
            step.loss = slot
            step.doubts.append("the script has set the gradient itself")
            return step
    return None


def step_of(context: Context, model: AuditedModel, entries: Sequence[Entry]) -> Step:
    backends = [each.backend for each in context.models]
    step = Step(entries, model.backend, backends, model.backend.device)
    step.log, step.limit_passed = context.recorder.log, context.record.limit_passed
    step.began_unrecorded = context.record.began_unrecorded
    if any(each.updates.count != then for entry in entries for each, then in entry.models.items()):
        step.doubts.append("weights have been updated since the forward")
    return step


def can_replay_alone(entries: Sequence[Entry], *, made_up_weights: bool = False) -> bool:
    """Peers lend a sharded model's weights only after a backward that all have measured."""
    backends = {model.backend for entry in entries for model in entry.models}
    alone = all(each.replays_alone(made_up_weights=made_up_weights) for each in backends)
    return bool(entries) and alone and is_whole(entries)


def can_replay_together(backend: Backend) -> bool:
    has_weights = backend.can_borrow() or not backend.borrows_weights
    return backend.replay_group is not None and has_weights


def why_no_replay(context: Context, entries: Sequence[Entry]) -> str:
    if not all(model.backend.replays_alone() for entry in entries for model in entry.models):
        return "No replay ran: this rank holds only a part of the model."
    return f"No replay ran: {context.record.limit_passed or 'the step is not on record'}."


def loss_was_bad(entries: Sequence[Entry]) -> bool:
    """No scale explains a loss that is not finite before it is scaled.

    A gradient penalty is the exception: it is computed from gradients that were scaled.
    """
    return any(
        entry.kind == SCALE
        and entry.loss is not None
        and not entry.loss.isfinite()
        and sum(each.kind == SCALE for each in needed_for(list(entries), [entry])) == 1
        for entry in entries
    )
