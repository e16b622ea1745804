"""The names by which a process's models, such as the trials of a sweep, are told apart."""

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import location


def trial_name(class_name: str | None, trial: Document) -> str:
    """Such as `Net #2 (lr 0.6, built at sweep.py:14)`."""
    rate, site = trial["learning_rate"], trial["site"]
    facts = [] if rate is None else [f"lr {rate:.3g}"]
    facts += [f"built at {location(site)}"] if site else []
    return short_trial_name(class_name, trial) + (f" ({', '.join(facts)})" if facts else "")


def short_trial_name(class_name: str | None, trial: Document) -> str:
    return f"{class_name or 'Model'} #{trial['number']}"


def trial_of(incident: Document) -> str:
    """Empty where its process has one model."""
    return trial_name(incident["model"], incident["trial"]) if incident["trial"] else ""
