"""The list that `gradaudit check` prints: each check as passed, failed, or not run and why."""

from collections import defaultdict
from collections.abc import Sequence

from gradaudit.options import Options
from gradaudit.run_dir.launch import Launch
from gradaudit_cli.wrapper.attached import Attached
from gradaudit_cli.wrapper.outcome import Outcome
from gradaudit_protos.checks import CHECKS, DEEP_AUDIT, FAILED, NOT_RUN, PASSED, SPLIT_MODEL
from gradaudit_protos.kinds import DECLARED, Kind

_WIDTH = len(NOT_RUN)


def checklist(
    launch: Launch, attached: Sequence[Attached], outcome: Outcome, options: Options
) -> list[str]:
    noted, rows = launch.checks(), []
    unseen = [detail for name, _, detail in noted if name == DEEP_AUDIT]
    hidden = [each for each in unseen if each != SPLIT_MODEL]
    for check in CHECKS:
        results = {result for name, result, _ in noted if name == check.name}
        reasons = [detail for name, _, detail in noted if name == check.name and detail]
        result = next((each for each in (FAILED, PASSED) if each in results), NOT_RUN)
        if options.ignores("wrong_gradient"):
            reasons = ["it is ignored"]
        elif result == NOT_RUN and not reasons:
            reasons = (check.name not in ("compiled", "clipping") and hidden) or [check.idle]
        elif result == PASSED and reasons:
            reasons = [f"in part: {reasons[0]}", *reasons[1:]]
        rows.append((result, check.claim, "; ".join(reasons[:3])))
    alarms = {each["kind"] for each in outcome.incidents if each["severity"] != "info"}
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for kind in DECLARED.values():
        if kind.severity != "info" and kind.name != "wrong_gradient":
            reason = _why_not_run(kind, attached, options, unseen)
            result = FAILED if kind.name in alarms else NOT_RUN if reason else PASSED
            alike[result, reason * (result == NOT_RUN)].append(kind.name)
    rows += [(result, f"no {', '.join(names)}", why) for (result, why), names in alike.items()]
    rows.sort(key=lambda row: (PASSED, NOT_RUN, FAILED).index(row[0]))
    return [f"{result:{_WIDTH}}  {claim}" + f": {why}" * bool(why) for result, claim, why in rows]


def _why_not_run(
    kind: Kind, attached: Sequence[Attached], options: Options, unseen: Sequence[str]
) -> str:
    if options.ignores(kind.name):
        return "it is ignored"
    if kind.needs_peers and all(each.world_size == 1 for each in attached):
        return "the job has one rank"
    if kind.needs_steps > options.steps:
        return f"it needs --steps {kind.needs_steps}"
    return unseen[0] if kind.needs_deep_audit and unseen else ""
