"""What became of a job's weights: skipped steps, poison, and where to restart from."""

from gradaudit_auditor.queries import Document
from gradaudit_cli.render import brief
from gradaudit_cli.render.text import counted, timestamp


def weights_lines(incident: Document) -> list[str]:
    evidence, poisoned = incident["evidence"], incident["poisoned"]
    lines = ["; ".join(filter(None, (_state(incident), *_actions(incident))))]
    if poisoned and (evidence["divergence"] or _at_a_recurrence(incident)):
        if name := brief.step_names(incident, [evidence["divergence"] or poisoned]):
            lines.append(f"restart from a checkpoint from before {name}")
        return lines
    last = {"step": evidence["last_clean_step"], "global_step": evidence["last_clean_global_step"]}
    if clean := brief.step_names(incident, [last]):
        at = f", at {timestamp(evidence['last_clean_time'])}" if evidence["last_clean_time"] else ""
        lines.append(f"last clean after {clean}{at}")
        if poisoned and not incident["resolved"]:
            lines.append("restart from a checkpoint that is no later than that")
    return lines


def _state(incident: Document) -> str:
    poisoned = incident["poisoned"]
    if not poisoned:
        return {True: "poisoned", False: "clean", None: ""}[
            incident["evidence"]["weights_poisoned"]
        ]
    name = brief.step_names(incident, [poisoned]) if _at_a_recurrence(incident) else ""
    state = f"poisoned at {name}" if name else "poisoned"
    return state + (", and finite again later" if incident["resolved"] else "")


def _at_a_recurrence(incident: Document) -> bool:
    return any(incident["poisoned"][key] != incident[key] for key in ("step", "global_step"))


def _actions(incident: Document) -> list[str]:
    actions = []
    if skipped := incident["skipped_steps"]:
        steps = "the step was" if skipped == incident["count"] == 1 else counted(skipped, "step")
        actions.append(f"{steps} skipped" + ("" if brief.is_alone(incident) else " on all ranks"))
    if incident["evidence"]["action"] == "stop":
        actions.append("the job was stopped")
    return actions
