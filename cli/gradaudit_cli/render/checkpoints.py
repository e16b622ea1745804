"""When a fault began, and which checkpoint is from before that."""

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.brief import own_step


def onset_lines(incident: Document) -> list[str]:
    if not (onset := incident["onset"]):
        return []
    measure = onset["measure"].replace("_", " ")
    step = own_step(incident, onset["step"])
    return [f"the {measure} of {onset['module']} left its trend first, by {step}"]


def checkpoint_lines(incident: Document) -> list[str]:
    newest, early = incident["checkpoint"], (incident["onset"] or {}).get("checkpoint")
    lines = []
    if newest:
        lines.append(f"{_name(incident, newest)} is the newest from before the fault")
    if early:
        lines.append(f"{_name(incident, early)} is the newest from before the onset")
    later, poisoned = incident["later_checkpoints"], incident["poisoned"]
    if poisoned and poisoned["step"] is not None and not incident["resolved"]:
        # One with a later step can hold no update from before the poison.
        if bad := [each for each in later if each["step"] > poisoned["step"]]:
            lines.append(f"poisoned weights are in {', '.join(each['path'] for each in bad)}")
    elif later and incident["kind"] == "gradient_spike" and not incident["skipped_steps"]:
        lines.append(f"{_name(incident, later[0])} and those after it hold the spike's update")
    return lines


def _name(incident: Document, checkpoint: Document) -> str:
    return f"{checkpoint['path']} ({own_step(incident, checkpoint['step'])})"
