"""The wrapper's last words."""

from collections.abc import Sequence

from gradaudit.options import Options
from gradaudit.run_dir.launch import Launch
from gradaudit_auditor import history
from gradaudit_auditor.queries import Document
from gradaudit_cli.render.brief import step_name
from gradaudit_cli.render.text import counted
from gradaudit_cli.render.trials import trial_of
from gradaudit_cli.wrapper.attached import Attached
from gradaudit_cli.wrapper.outcome import Outcome

_LISTED_TRIALS = 10


def why_none_attached(launch: Launch) -> str:
    if launch.declined():
        return "the agent declined every model, for the reasons above"
    if launch.marked("torch"):
        return "the job imported torch, but nothing trained"
    if launch.marked("python"):
        return "no Python process of the job imported torch"
    return (
        "no Python process loaded the agent; `python -I`, `-E` and `-S`, a launcher that resets"
        " PYTHONPATH, a container and another machine all escape it"
    )


def audited(attached: Sequence[Attached]) -> str:
    """`4 ranks`, or `1 process` in a job that has no process group."""
    if any(rank.world_size > 1 for rank in attached):
        return counted(len({rank.rank for rank in attached}), "rank")
    processes = len({rank.process_id for rank in attached})
    return "1 process" if processes == 1 else f"{processes:,} processes"


def not_checked(options: Options) -> str:
    """What an all-clear leaves open."""
    what = "custom backwards and compiled code" if options.deep_every else "finite gradients"
    return f"not checked: whether {what} are right; `gradaudit check` does that"


def sum_up(attached: Sequence[Attached], result: Outcome, source: str) -> list[str]:
    """`source` holds the flags with which a query finds this run."""
    incidents = result.incidents
    by_severity = {
        severity: [incident for incident in incidents if incident["severity"] == severity]
        for severity in ("error", "warning", "info")
    }
    alarms = by_severity["error"] + by_severity["warning"]
    counts = [
        counted(len(by_severity[severity]), severity)
        for severity in ("error", "warning")
        if by_severity[severity]
    ]
    outcome = " and ".join(counts) or (
        "outcome unknown" if result.unknown else "no errors or warnings"
    )
    if repeats := sum(bool(incident["repeat_of"]) for incident in alarms):
        which = "" if repeats == len(alarms) else f" {repeats:,} of them"
        outcome += f",{which} as in an earlier attempt"
    outlines = list(map(history.Outline.of, incidents))
    if skipped := history.skipped_steps(outlines):
        outcome += f"; {counted(skipped, 'step')} skipped"
    by_id = {incident["id"]: incident for incident in incidents}
    worst = alarms[0] if alarms else None
    if poisoned := history.poisoned(outlines, attached[-1].attempt_id):
        since = step_name(poisoned["step"], poisoned["global_step"])
        worst = by_id[poisoned["incident"]]
        whose = f" of {trial_of(worst)}" if worst["trial"] else ""
        outcome += f"; the weights{whose} are poisoned" + (since and f" since {since}")
    if worst and (cause := history.first_cause(worst, by_id)) is not worst:
        outcome += f"; the {cause['kind']} is the likely cause of the {worst['kind']}"
        worst = cause
    if counts and result.unknown:
        outcome += "; there may be more"
    line = f"run {attached[-1].run_name}, {audited(attached)} audited: {outcome}"
    if worst and result.stored:
        line += f"; see `gradaudit show {worst['id']}{source}`"
    lines = [line, *_trial_lines(alarms)]
    lines += [
        f"info: {incident['kind']} in {counted(incident['count'], 'step')}: {incident['summary']}"
        for incident in by_severity["info"]
    ]
    reasons = dict.fromkeys(entry["summary"] for entry in result.unknown)
    return lines + [f"unknown: {reason}" for reason in reasons]


def _trial_lines(alarms: Sequence[Document]) -> list[str]:
    """Which of a process's several models have something wrong, and what."""
    kinds: dict[str, dict[str, None]] = {}
    named = (each for each in alarms if each["trial"])
    for incident in sorted(named, key=lambda each: (each["model"] or "", each["trial"]["number"])):
        poisoned = incident["poisoned"] and not incident["resolved"]
        kind = incident["kind"] + (" (weights poisoned)" if poisoned else "")
        kinds.setdefault(trial_of(incident), {})[kind] = None
    lines = [f"  {name}: {', '.join(own)}" for name, own in kinds.items()]
    if (more := len(lines) - _LISTED_TRIALS) > 0:
        lines[_LISTED_TRIALS:] = [f"  and {counted(more, 'more model')}"]
    return lines
