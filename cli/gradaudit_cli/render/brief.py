"""An incident in a few lines, and the phrases that the longer forms share with it."""

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import listed, location, numbered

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
    "reduce": "the reduction of gradients",
    "optimizer": "the optimizer's update",
}


def brief(incident: Document, source: str = "") -> list[str]:
    """`source` holds the flags with which other commands find this incident."""
    where = " ".join(filter(None, (incident["kind"], when(incident), origin(incident))))
    lines = [f"{incident['severity']}: {where}: {incident['summary']}"]
    if described := cause(incident):
        lines.append(f"  {described}")
    for name, prefix in (("site", ""), ("saved_site", "saved at ")):
        if site := incident["evidence"].get(name):
            lines.append(f"  {prefix}{location(site)}: {source_line(site)}".rstrip(": "))
    return [*lines, f"  more: gradaudit show {incident['id']}{source}"]


def step_name(step: int | None, global_step: int | None) -> str:
    if step is None:
        return "" if global_step is None else f"global step {global_step}"
    return f"step {step}" + ("" if global_step in (None, step) else f" (global step {global_step})")


def when(incident: Document) -> str:
    name = step_name(incident["step"], incident["global_step"])
    return f"at {name}" if name else ""


def origin(incident: Document) -> str:
    if not incident["origin_ranks"]:
        return ""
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


def source_line(site: Document) -> str:
    index = site["line"] - site["source_start"]
    return str(site["source"][index]).strip() if 0 <= index < len(site["source"]) else ""
