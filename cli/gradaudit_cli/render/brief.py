"""An incident in a few lines, and the phrases that the longer forms share with it."""

from collections.abc import Iterator, Sequence

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.stack import library_line
from gradaudit_cli.render.text import listed, location, numbered
from gradaudit_cli.render.trials import trial_of

_WRITERS = {
    "user": "the script",
    "optimizer": "the optimizer",
    "ddp_buffer_sync": "DDP's buffer broadcast",
}
_PHASES = {
    "input": "the batch",
    "weights": "the weights, before training began",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "after_backward": "the gradients, after the backward pass",
    "reduce": "the reduction of gradients",
    "optimizer": "the optimizer's update",
}


def brief(incident: Document, source: str = "") -> list[str]:
    """`source` holds the flags with which other commands find this incident."""
    what = f"{incident['kind']} {where(incident)}".rstrip()
    lines = [f"{incident['severity']}: {what}: {incident['summary']}"]
    if optimizer := diverged_by(incident):
        lines.append(f"  {_quoted(optimizer)}")
    else:
        lines += [f"  {line}" for line in _cause_lines(incident)]
    if blamed := rows(incident):
        lines.append(f"  from {listed(blamed)}")
    related = (*symptom_lines(incident), *repeat_lines(incident), *checkpoint_lines(incident))
    lines += [f"  {line}" for line in related]
    return [*lines, f"  more: gradaudit show {incident['id']}{source}"]


def _cause_lines(incident: Document) -> Iterator[str]:
    if described := cause(incident):
        yield described
    if inner := library_line(incident["evidence"]):
        yield _quoted(inner)
    for name, prefix in (("site", ""), ("saved_site", "saved at ")):
        if site := incident["evidence"].get(name):
            yield prefix + _quoted(site)


def _quoted(site: Document) -> str:
    return f"{location(site)}: {source_line(site)}".rstrip(": ")


def diverged_by(incident: Document) -> Document | None:
    """The optimizer's line, which matters more than the line where the values overflowed."""
    divergence = incident["evidence"]["divergence"]
    return divergence["site"] if divergence else None


def symptom_lines(incident: Document) -> list[str]:
    cause = incident["symptom_of"]
    return [f"probably an effect of the {cause['kind']} in {cause['incident']}"] if cause else []


def rows(incident: Document) -> list[str]:
    return [f"dataset[{row}]" for row in incident["cause"]["rows"] or ()]


def repeat_lines(incident: Document) -> list[str]:
    first = incident["repeat_of"]
    if not first:
        return []
    return [
        f"attempt {incident['attempt_number']} repeats incident {first['incident']} of attempt"
        f" {first['attempt_number']}"
    ]


def checkpoint_lines(incident: Document) -> list[str]:
    """Where weights that were bad from the start may come from."""
    lines = []
    for earlier in incident["poisoned_by"]:
        name = step_name(earlier["step"], earlier["global_step"])
        what = f"incident {earlier['incident']} poisoned its weights" + (name and f" at {name}")
        same_run = earlier["run_id"] == incident["run_id"]
        run = "an earlier attempt" if same_run else f"run {earlier['run']}"
        lines.append(f"if the checkpoint is from {run}: {what}")
    return lines


def step_name(step: int | None, global_step: int | None) -> str:
    """As the script's logs number it, if that is known."""
    if global_step not in (None, step):
        return f"global step {global_step}"
    return "" if step is None else f"step {step}"


def step_names(incident: Document, moments: Sequence[Document]) -> str:
    """Other steps of an incident, such as `global steps 33, 41`. Each has both step numbers."""
    steps, global_steps = ([each[key] for each in moments] for key in ("step", "global_step"))
    if None not in global_steps and global_steps != steps:
        return numbered("global step", global_steps)
    if not (known := [step for step in steps if step is not None]):
        return ""
    resumed = incident["global_step"] not in (None, incident["step"])
    return numbered("step", known) + (" of this attempt" if resumed else "")


def own_step(incident: Document, step: int) -> str:
    """Another step of an incident, for which the script's number is not known."""
    return step_names(incident, [{"step": step, "global_step": None}])


def when(incident: Document) -> str:
    step, global_step = incident["step"], incident["global_step"]
    if not (name := step_name(step, global_step)):
        return ""
    both = step is not None and global_step not in (None, step)
    return f"at {name}" + (f" (step {step} of this attempt)" if both else "")


def where(incident: Document) -> str:
    trial = trial_of(incident)
    return " ".join(filter(None, (when(incident), trial and f"of {trial}", origin(incident))))


def is_alone(incident: Document) -> bool:
    """Whether it happened in a job of one process, where ranks mean nothing to the user."""
    return bool(incident["world_size"] == 1)


def origin(incident: Document) -> str:
    if not incident["origin_ranks"]:
        return ""
    if is_alone(incident):
        return "".join(f"on {host}" for host in incident["origin_hosts"][:1])
    hosts = f" ({listed(incident['origin_hosts'], limit=3)})" if incident["origin_hosts"] else ""
    return f"on {numbered('rank', incident['origin_ranks'])}{hosts}"


def cause(incident: Document) -> str:
    """Such as `aten.log in the forward pass, module head, tensor head.weight`."""
    facts = incident["cause"]
    phase = facts["phase"] and f"in {_PHASES.get(facts['phase'], facts['phase'])}"
    parts = [" ".join(filter(None, (facts["op"], phase)))]
    if facts["module"] is not None:
        parts.append(f"module {facts['module']}" if facts["module"] else "the root module")
    if facts["tensor"]:
        parts.append(f"tensor {facts['tensor']}")
    if facts["writer"]:
        parts.append(f"written by {_WRITERS.get(facts['writer'], facts['writer'])}")
    return ", ".join(filter(None, parts))


def acknowledgement(incident: Document) -> str:
    if not (said := incident["acknowledged"]):
        return ""
    return f"acknowledged by {said['by']} at {said['time']}" + (
        said["note"] and f": {said['note']}"
    )


def source_line(site: Document) -> str:
    index = site["line"] - site["source_start"]
    return str(site["source"][index]).strip() if 0 <= index < len(site["source"]) else ""
