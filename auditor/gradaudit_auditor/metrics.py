"""What Prometheus sees: aggregates for each run, and never a series for each rank."""

import math
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gradaudit_auditor import history
from gradaudit_auditor.alerts import alerts_of
from gradaudit_auditor.correlate.facts import MAX_DROP_REASONS, SEVERITIES
from gradaudit_auditor.ingest.attempt import Attempt
from gradaudit_auditor.ingest.auditor import Auditor
from gradaudit_auditor.ingest.run import Run
from gradaudit_auditor.pages import incident_page
from gradaudit_protos.kinds import KINDS

EXPORTED_SUSPECTS = 8
# How far the alert rules look back for a run's earlier count.
OLD_SECONDS = 6 * 3600
# These are exported as zeros from the start, so that `increase` sees the first of each.
DROP_REASONS = ("queue_full", "spool_full")
REFUSAL_REASONS = ("attempts", "findings", "malformed", "models", "ranks", "rate", "runs", "token")

# Name, labels and help. A name that ends in `_total` is a counter.
METRICS = (
    ("run_info", "run run_id state", "Always 1. Gives each run's id and state."),
    ("incidents_total", "run kind severity", "Incidents over all attempts of the run."),
    ("repeated_errors", "run kind", "Errors that repeat a fault of an earlier attempt."),
    ("old_incidents", "run kind severity repeat", "Incidents of attempts over for six hours."),
    ("weights_poisoned", "run", "1 while the latest attempt's weights hold a NaN or Inf."),
    ("skipped_steps", "run", "Steps dropped for a NaN or Inf, over all attempts."),
    ("stalls", "run", "Stalls that are not resolved, while the run is running."),
    ("acknowledged", "run topic kind", "1 once all incidents behind an alert are acknowledged."),
    ("incident_page", "run topic kind url", "Always 1. The page of an alert's incident."),
    ("ranks", "run state", "Ranks of the latest attempt: connected, exited, lost or missing."),
    ("attempts", "run", "How many times the run has started."),
    ("step", "run", "The latest step of any rank."),
    ("rounds", "run", "Gradient reductions of the latest attempt, summed over its models."),
    ("global_step", "run", "The latest step as the script numbers it."),
    ("last_report_timestamp_seconds", "run", "When the run was last heard."),
    ("gradient_norm", "run stat", "The min, median and max of local norms, and the reduced norm."),
    ("loss_scale", "run", "The GradScaler's scale."),
    ("layer_steps_to_limit", "run module dtype", "Steps until a growing layer overflows."),
    ("suspect_rank_incidents", "run rank host", "Open errors and warnings born on a rank."),
    ("agent_errors_total", "run", "Errors inside the run's agents."),
    ("host_faults", "host", "Stored faults born on a host that a replay did not reproduce."),
    ("reports_dropped_total", "reason", "Reports that agents dropped."),
    ("reports_refused_total", "reason", "Reports that this auditor refused."),
    ("batches_received_total", "", "Batches taken from ranks and spools."),
    ("findings_received_total", "", "Findings taken, counting each revision and repeat."),
    ("streams", "", "Open streams, from nodes and from ranks that have no wrapper."),
    ("store_up", "", "1 while the database takes writes."),
    ("store_errors_total", "", "Failed calls of the database."),
    ("store_commits_total", "", "Commits of reports."),
    ("store_commit_seconds_total", "", "Time spent in those commits."),
    ("runs_expired_total", "", "Runs deleted for their age."),
    ("loop_lag_seconds", "", "How late the auditor's event loop last ran."),
    ("internal_errors_total", "", "Errors inside the auditor. Its log has each one."),
)

Sample = tuple[str, tuple[str, ...], float]


def collect(auditor: Auditor) -> list[Metric]:
    """Must be called on the auditor's event loop."""
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for name, labels, text in METRICS:
        family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        families[name] = family(f"gradaudit_{name}", text, labels=labels.split())
    taken = set()
    for run in auditor.runs.values():
        label = f"{run.label}#{run.id}" if run.label in taken else run.label
        taken.add(label)
        for name, values, number in _of_run(run, auditor.clock()):
            families[name].add_metric((label, *values), number)
        for name, values, number in _of_alerts(run, auditor):
            families[name].add_metric((label, *values), number)
    for name, values, number in _of_auditor(auditor):
        families[name].add_metric(values, number)
    return list(families.values())


def _of_run(run: Run, now: float) -> Iterator[Sample]:
    attempt, totals, summaries = run.latest, run.totals(), run.summaries()
    facts, summary = attempt.facts, attempt.summary
    yield "run_info", (run.id, summary.outcome()), 1
    for kind in KINDS:
        for severity in SEVERITIES:
            yield "incidents_total", (kind, severity), totals[f"{kind}/{severity}"]
    yield from _of_history(run)
    yield from _of_old_attempts(run, now)
    yield "stalls", (), attempt.unresolved_stalls if summary.outcome() == "running" else 0

    exited = {rank for rank, member in facts.members.items() if member.goodbye}
    connected = len(attempt.connected.keys() & facts.members.keys() - exited)
    yield "ranks", ("connected",), connected
    yield "ranks", ("exited",), len(exited)
    yield "ranks", ("lost",), len(facts.members) - len(exited) - connected
    yield "ranks", ("missing",), facts.world_size - len(facts.members)
    yield "attempts", (), len(summaries)
    yield "step", (), summary.step or 0
    yield "rounds", (), sum(attempt.rounds.values())
    if summary.global_step is not None:
        yield "global_step", (), summary.global_step
    yield "last_report_timestamp_seconds", (), attempt.heard
    yield from _of_gradients(attempt)
    for near in summary.near_limit:
        yield "layer_steps_to_limit", (near["module"], near["dtype"]), near["steps_left"]
    for rank, count in attempt.suspects.most_common(EXPORTED_SUSPECTS):
        member = facts.members.get(rank)
        yield "suspect_rank_incidents", (str(rank), member.host if member else ""), count
    yield "agent_errors_total", (), sum(one.agent_errors for one in summaries)


def _of_history(run: Run) -> Iterator[Sample]:
    outlines, latest = run.outlines(), run.latest
    attempt_id, running = latest.facts.attempt_id, latest.summary.outcome() == "running"
    errors = [each for each in outlines if each.severity == "error"]
    repeats = history.repeats(errors, run.attempt_ids())
    # Until its diagnosis is in, an error of a kind that came before must not page either.
    earlier = {each.kind for each in errors if running and each.attempt != attempt_id}
    repeated = Counter(
        each.kind
        for each in errors
        if each.id in repeats
        or (each.diagnosing and each.attempt == attempt_id and each.kind in earlier)
    )
    for kind in KINDS:
        yield "repeated_errors", (kind,), repeated[kind]
    yield "weights_poisoned", (), history.poisoned(outlines, attempt_id) is not None
    yield "skipped_steps", (), history.skipped_steps(outlines)


def _of_alerts(run: Run, auditor: Auditor) -> Iterator[Sample]:
    for alert in alerts_of(run, auditor.clock()) if run.acknowledgements or auditor.ui_url else ():
        if alert.incident is None:
            yield "acknowledged", (alert.topic, alert.kind), 1
        elif auditor.ui_url:
            url = auditor.ui_url + incident_page(alert.incident)
            yield "incident_page", (alert.topic, alert.kind, url), 1


def _of_old_attempts(run: Run, now: float) -> Iterator[Sample]:
    """What a requeued run brings back into metrics, after Prometheus has lost sight of it."""
    if not (old := run.attempts_silent_since(now - OLD_SECONDS)):
        return
    outlines = run.outlines()
    repeats = history.repeats(outlines, run.attempt_ids())
    counts = Counter(
        (each.kind, each.severity, "true" if each.id in repeats else "false")
        for each in outlines
        if each.attempt in old
    )
    for labels, count in sorted(counts.items()):
        yield "old_incidents", labels, count


def _of_gradients(attempt: Attempt) -> Iterator[Sample]:
    """The first model that still reports stands for the run."""
    ledgers = attempt.observer.ledgers.values()
    recent = max((one.heard for one in ledgers), default=0) - 3 * attempt.facts.report_seconds
    ledger = next((one for one in ledgers if one.heard >= recent), None)
    if ledger is None:
        return
    norms = sorted(p.local_norm for p in ledger.positions.values() if p.local_norm >= 0)
    for stat, place in (("min", 0), ("median", len(norms) // 2), ("max", -1)):
        yield "gradient_norm", (stat,), norms[place] if norms else math.nan
    yield "gradient_norm", ("reduced",), ledger.reduced_norm
    if ledger.loss_scale:
        yield "loss_scale", (), ledger.loss_scale


def _of_auditor(auditor: Auditor) -> Iterator[Sample]:
    health = auditor.health
    for host, faults in health.host_faults.items():
        yield "host_faults", (host,), faults
    reasons = list(dict.fromkeys([*DROP_REASONS, *sorted(health.dropped)]))
    for reason in reasons[: 2 * MAX_DROP_REASONS]:
        yield "reports_dropped_total", (reason,), health.dropped.get(reason, 0)
    for reason in REFUSAL_REASONS:
        yield "reports_refused_total", (reason,), health.refused[reason]
    yield "batches_received_total", (), health.batches
    yield "findings_received_total", (), health.findings
    yield "streams", (), auditor.streams
    yield "store_up", (), health.store_up
    yield "store_errors_total", (), health.store_errors
    yield "store_commits_total", (), health.commits
    yield "store_commit_seconds_total", (), health.commit_seconds
    yield "runs_expired_total", (), health.expired_runs
    yield "loop_lag_seconds", (), health.lag_seconds
    yield "internal_errors_total", (), health.internal_errors
