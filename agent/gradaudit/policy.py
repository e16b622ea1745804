"""`--on-nonfinite skip` and `stop`. Every rank of the group gets here in the same step."""

from gradaudit.detecting.context import Context
from gradaudit.guard import guard, log
from gradaudit.host.barrier import StoreBarrier
from gradaudit.stopping import TrainingStopped
from gradaudit.watch import buffers
from gradaudit.watch.model import AuditedModel
from gradaudit.watch.updates import parameters_of
from gradaudit_protos.v1.ingest_pb2 import Finding


def act(
    context: Context, model: AuditedModel, finding: Finding | None, *, fatal: bool, scaled: bool
) -> None:
    """With `fatal`, the weights are bad already."""
    options = context.options
    if options.on_nonfinite == "report":
        return
    model.skipped_in_a_row += not model.dropping
    model.skipped_updates += not (scaled or model.dropping)
    drop_step(context, model, scaled=scaled)
    if fatal:
        reason = "the weights are not finite"
    elif model.updates_in_backward:
        reason = "a gradient is not finite, and the optimizer has run inside backward"
    elif options.on_nonfinite == "stop":
        reason = "a gradient is not finite"
    elif model.skipped_in_a_row > options.max_skips:
        reason = f"the gradient is still not finite after {options.max_skips} skipped steps"
    else:
        return
    if finding is not None:
        finding.evidence.action = "stop"
        finding.evidence.weights_poisoned = fatal or model.updates_in_backward
        context.reporter.publish(finding)
    _stop(context, model, reason)


def drop_step(context: Context, model: AuditedModel, *, scaled: bool) -> None:
    """A scaler skips by itself, and fails if it finds no gradients."""
    model.dropping = not scaled
    audited = {key for each in context.models.values() for key in each.names}
    stepped = (each for optimizer in context.optimizers for each in parameters_of(optimizer))
    # A loss's own parameters, such as a temperature, had the same backward.
    outside = [each for each in stepped if id(each) not in audited]
    for parameter in () if scaled else (*model.parameters.values(), *outside):
        parameter.grad = None
    buffers.restore(model.before_update or [])


def _stop(context: Context, model: AuditedModel, reason: str) -> None:
    context.reporter.wait_until_stored()
    if context.launch is not None:
        guard(context.launch.mark, "stopped")
    elif context.reporter.rank.rank == 0:
        log.error("gradaudit: stopping the job: %s", reason)
    # The first rank to exit gets the others killed, and each node needs its own mark.
    barrier = StoreBarrier(f"{context.reporter.rank.attempt_id}/stop", model.pulse.model.group_size)
    barrier.arrive(diagnosing=False)
    barrier.wait(0)
    raise TrainingStopped(f"gradaudit stopped the job in step {model.step}: {reason}")
