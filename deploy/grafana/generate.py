"""Writes the Grafana dashboard to the given file. `make dashboard` runs it."""

import sys
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import DataSourceRef, ScaleDistribution
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
# Two auditors may each have a run of one name.
RUN = 'run="$run", instance=~"$auditor"'
AUDITOR = 'job="gradaudit"'
RUNNING = 'gradaudit_run_info{state="running"}'
COUNTED_KINDS = {
    "stuck_parameter": ("Stuck parameters", "Running runs in which a parameter never moves."),
    "stale_gradient": ("Stale gradients", "Running runs that apply gradients again."),
    "duplicate_data": ("Duplicate data", "Running runs whose replicas share their batches."),
    "not_learning": ("Not learning", "Running runs whose training cannot change the model."),
    "loss_mistake": ("Loss mistakes", "Running runs whose loss is built wrongly."),
    "wrong_gradient": ("Wrong gradients", "Running runs whose gradient is not that of the loss."),
    "untied_parameter": ("Untied", "Running runs that train two copies of a tied parameter."),
    "collective_mismatch": ("Mismatched", "Running runs whose ranks are in different collectives."),
}


def panel(builder: Any, title: str, about: str, span: int, height: int) -> Any:
    return builder.title(title).description(about).datasource(SOURCE).span(span).height(height)


def number(title: str, about: str, expr: str, *, alarming: bool = False) -> stat.Panel:
    steps = [model.Threshold(value=None, color="green")]
    if alarming:
        steps.append(model.Threshold(value=1, color="red"))
    thresholds = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)
    query = prometheus.Dataquery().ref_id("A").expr(expr).instant()
    return panel(stat.Panel(), title, about, 4, 4).thresholds(thresholds).with_target(query)


def listing(title: str, about: str, expr: str, value: str, span: int = 12) -> table.Panel:
    query = prometheus.Dataquery().ref_id("A").expr(expr).instant().format(PromQueryFormat.TABLE)
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": value}}
    tidy = model.DataTransformerConfig(id_val="organize", options=columns)
    built = panel(table.Panel(), title, about, span, 8).no_value("none")
    return built.with_target(query).with_transformation(tidy)


def graph(
    title: str, about: str, lines: dict[str, str], unit: str = "short", log: int | None = None
) -> timeseries.Panel:
    """`lines` maps each legend to its query."""
    built = panel(timeseries.Panel(), title, about, 8, 8).unit(unit)
    for letter, (legend, expr) in zip("ABCD", lines.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expr).legend_format(legend).range()
        built.with_target(query)
    if log:
        scale = common.ScaleDistributionConfig().type(ScaleDistribution.LOG).log(log)
        built.scale_distribution(scale)
    return built


def rate(metric: str) -> str:
    return f"rate({metric}[$__rate_interval])"


def runs_with(kind: str) -> stat.Panel:
    title, about = COUNTED_KINDS[kind]
    alarms = f'gradaudit_incidents_total{{kind="{kind}", severity!="info"}}'
    runs = f"count(({alarms} > 0) and on (instance, run) {RUNNING}) or vector(0)"
    return number(title, about, runs, alarming=True).span(24 // len(COUNTED_KINDS))


def fleet() -> list[Any]:
    errors = 'sum by (instance, run) (gradaudit_incidents_total{severity="error"}) > 0'
    link = model.DashboardLink(
        title="Show this run",
        url="/d/gradaudit?var-run=${__data.fields.run}&var-auditor=${__data.fields.instance}"
        "&${__url_time_range}",
    )
    sick = listing(
        "Sick runs",
        "Runs that have errors or warnings. Next: gradaudit incidents --name RUN",
        'sum by (instance, run, kind, severity) (gradaudit_incidents_total{severity!="info"} > 0)'
        " * on (instance, run) group_left (state)"
        " (topk by (instance, run) (1, timestamp(gradaudit_run_info)) * 0 + 1)",
        "incidents",
        span=16,
    ).override_by_name("run", [model.DynamicConfigValue(id_val="links", value=[link])])
    return [
        number("Running", "Runs that report now.", f"count({RUNNING}) or vector(0)"),
        number(
            "Running with errors",
            "Runs that train on although they have an error.",
            f"count({errors} and on (instance, run) {RUNNING}) or vector(0)",
            alarming=True,
        ),
        number(
            "Running poisoned",
            "Runs that train on with NaN or Inf in their weights.",
            f"count(gradaudit_weights_poisoned > 0 and on (instance, run) {RUNNING}) or vector(0)",
            alarming=True,
        ),
        number(
            "Skipping",
            "Running runs that have dropped steps for a NaN or Inf.",
            f"count(gradaudit_skipped_steps > 0 and on (instance, run) {RUNNING}) or vector(0)",
        ),
        number(
            "Stalled",
            "Runs whose ranks wait for one that does not come.",
            "count(gradaudit_stalls > 0) or vector(0)",
            alarming=True,
        ),
        number("Ranks", "Connected ranks.", 'sum(gradaudit_ranks{state="connected"}) or vector(0)'),
        *map(runs_with, COUNTED_KINDS),
        sick,
        listing(
            "Suspect hosts",
            "Faults that a replay did not reproduce. Next: gradaudit hosts",
            "sort_desc(max by (host) (gradaudit_host_faults))",
            "faults",
            span=8,
        ),
    ]


def one_run() -> list[Any]:
    return [
        graph(
            "Step rate",
            "Steps a second.",
            {"{{instance}}": f"clamp_min(deriv(gradaudit_step{{{RUN}}}[$__rate_interval]), 0)"},
        ),
        graph(
            "Gradient norm across ranks",
            "Each rank's norm before the reduction, and the reduced norm. A max far above the"
            " median is one rank that averaging hides.",
            {"{{stat}}": f"gradaudit_gradient_norm{{{RUN}}}"},
            log=10,
        ),
        graph(
            "Loss scale",
            "The GradScaler's scale. Empty without one.",
            {"scale": f"gradaudit_loss_scale{{{RUN}}}"},
            log=2,
        ),
        graph(
            "Ranks by state",
            "Lost ranks went away without a goodbye. Missing ones have never reported.",
            {"{{state}}": f"gradaudit_ranks{{{RUN}}}"},
        ),
        listing(
            "Suspect ranks",
            "The ranks on which most of the run's open incidents were born.",
            f"sort_desc(max by (instance, rank, host) (gradaudit_suspect_rank_incidents{{{RUN}}}))",
            "incidents",
            span=8,
        ),
        listing(
            "Layers near their dtype's limit",
            "Steps until each overflows, at its present pace. Next: gradaudit layers",
            f"sort(min by (module, dtype) (gradaudit_layer_steps_to_limit{{{RUN}}}))",
            "steps left",
            span=8,
        ),
    ]


def auditors() -> list[Any]:
    dropped = f"sum by (reason) ({rate('gradaudit_reports_dropped_total')})"
    refused = f"sum by (reason) ({rate('gradaudit_reports_refused_total')})"
    return [
        graph(
            "Up",
            "Whether each auditor can be scraped, and can write to its database.",
            {"{{instance}}": f"up{{{AUDITOR}}}", "{{instance}} database": "gradaudit_store_up"},
        ),
        graph(
            "Reports taken",
            "A second.",
            {
                "batches": f"sum({rate('gradaudit_batches_received_total')})",
                "findings": f"sum({rate('gradaudit_findings_received_total')})",
            },
        ),
        graph(
            "Reports lost, and errors",
            "A second. All should be zero.",
            {
                "dropped: {{reason}}": dropped,
                "refused: {{reason}}": refused,
                "errors in auditors": f"sum({rate('gradaudit_internal_errors_total')})",
            },
        ),
        graph(
            "Errors in agents",
            "In all, for the runs that are exported. A rate would miss those from a run's start.",
            {"errors": "sum(gradaudit_agent_errors_total)"},
        ),
        graph(
            "Load",
            "Cores in use, and the share of time spent in commits.",
            {
                "{{instance}} CPU": rate(f"process_cpu_seconds_total{{{AUDITOR}}}"),
                "{{instance}} commits": rate("gradaudit_store_commit_seconds_total"),
            },
            unit="percentunit",
        ),
        graph(
            "Memory",
            "Resident.",
            {"{{instance}}": f"process_resident_memory_bytes{{{AUDITOR}}}"},
            unit="bytes",
        ),
        graph(
            "Event loop lag",
            "It grows when an auditor has more ranks than it can serve.",
            {"{{instance}}": "gradaudit_loop_lag_seconds"},
            unit="s",
        ),
    ]


def build() -> model.Dashboard:
    incidents = 'run:gradaudit_incidents:max{run="$run"}'
    old = 'sum without (repeat) (run_repeat:gradaudit_old_incidents:max{run="$run"})'
    before = f"max_over_time({incidents}[6h] offset 1m) or {old} or 0 * {incidents}"
    board = (
        dashboard.Dashboard("gradaudit")
        .uid("gradaudit")
        .refresh("30s")
        .time("now-3h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(
            dashboard.QueryVariable("run")
            .datasource(SOURCE)
            .query("label_values(gradaudit_run_info, run)")
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.ALPHABETICAL_ASC)
        )
        .with_variable(
            dashboard.QueryVariable("auditor")
            .datasource(SOURCE)
            .query('label_values(gradaudit_run_info{run="$run"}, instance)')
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .multi(True)
            .include_all(True)
        )
        .annotation(
            dashboard.AnnotationQuery()
            .name("Incidents")
            .datasource(SOURCE)
            .enable(True)
            .icon_color("red")
            .expr(f"{incidents} - ({before}) > 0")
            .step("1m")
            .title_format("{{kind}}")
            .text_format("{{severity}} in {{run}}")
        )
    )
    for title, panels in (("Fleet", fleet()), ("Run $run", one_run()), ("Auditors", auditors())):
        board.with_row(dashboard.Row(title))
        for each in panels:
            board.with_panel(each)
    return board.build()


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(JSONEncoder(sort_keys=True, indent=2).encode(build()) + "\n")
