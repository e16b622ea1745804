"""`gradaudit show`: one incident, laid out like a compiler's error."""

import math
import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from gradaudit_auditor.defaults import complete_incident
from gradaudit_auditor.queries import Document
from gradaudit_cli.render import brief
from gradaudit_cli.render.checkpoints import checkpoint_lines, onset_lines
from gradaudit_cli.render.stack import frame, library_line, stack_lines
from gradaudit_cli.render.terminal import SEVERITY_STYLES
from gradaudit_cli.render.text import counted, listed, numbered, plain
from gradaudit_cli.render.weights import weights_lines
from gradaudit_protos.kinds import DECLARED

_LABEL_WIDTH = 12
_GUTTER = "bright_blue"
_BARS = "▁▂▃▄▅▆▇█"
_PLOTTED_STEPS = 48
_POSITIONS = 8
_DETAILS = ("operands", "path", "parameters", "steps")
_VERDICTS = {
    "reproduced": "a replay of the step made it again, so it comes from the data or the code",
    "compiled_only": "it recurs compiled and not in eager mode, so suspect the compiler",
    "not_reproduced": "the same kernels gave finite values the second time, so suspect the"
    " hardware and see `gradaudit hosts`",
    "inconclusive": "a replay could not settle whether it recurs",
}
_SITE_REMARKS = {name: kind.site_remark for name, kind in DECLARED.items()}

# A label, and the lines that stand beside it.
Row = tuple[str, Sequence[str]]


def explain(incident: Document, width: int, replay: Sequence[str] = (), *, more: str = "") -> Text:
    """`replay` says how to replay it, or why that can no longer be done.

    With `more`, the command that shows everything, the rows that few people read are left out.
    """
    incident = complete_incident(incident)
    blocks = [_heading(incident)]
    blocks += [_excerpt(site, remark) for site, remark in sites(incident)]
    groups = row_groups(incident, replay)
    if more and any(label in _DETAILS and any(said) for rows in groups for label, said in rows):
        groups = [[row for row in rows if row[0] not in _DETAILS] for rows in groups]
        groups[-1].append(("more", [more]))
    blocks += [Text("\n").join(_lay_out(rows, width)) for rows in groups]
    return Text("\n\n").join(block for block in blocks if block)


def row_groups(incident: Document, replay: Sequence[str]) -> list[list[Row]]:
    """All that is said below the source lines. An empty line says nothing."""
    evidence = incident["evidence"]
    return [
        [
            ("why", [evidence["why"]]),
            ("fix", [evidence["fix"]]),
            ("note", [*brief.symptom_lines(incident), *evidence["notes"]]),
        ],
        list(_cause_rows(incident)),
        list(_spread_rows(incident)),
        list(_next_rows(incident, replay)),
    ]


def identity(incident: Document) -> str:
    number = incident["attempt_number"] or 1
    attempt = f", attempt {number}" if number > 1 or incident["repeated_in"] else ""
    return f"incident {incident['id']} of run {incident['run']}{attempt}, {incident['time']}"


def _heading(incident: Document) -> Text:
    title, where = f"{incident['severity']}[{incident['kind']}]", brief.where(incident)
    return Text.assemble(
        (plain(title), SEVERITY_STYLES.get(incident["severity"], "bold")),
        (plain(f": {incident['summary']}"), "bold"),
        f"\n  {plain(where)}" if where else "",
        (f"\n  {plain(identity(incident))}", "dim"),
    )


def sites(incident: Document) -> Iterator[tuple[Document, str]]:
    """Each line that it names, with what happened there."""
    evidence, op = incident["evidence"], incident["cause"]["op"]
    if optimizer := brief.diverged_by(incident):
        yield optimizer, "this optimizer's updates made it diverge"
    elif evidence["site"]:
        made = f"{op} made the value" if op else "the value shows here"
        remark = made if incident["kind"] == "nonfinite" else _SITE_REMARKS.get(incident["kind"])
        if inner := library_line(evidence):
            yield inner, remark or ""
        yield evidence["site"], "inside this call" if inner else remark or ""
    if evidence["saved_site"]:
        yield evidence["saved_site"], "saved for the backward pass here"
    remarks = ("the write comes after this line", "and before this one")
    yield from zip(evidence["between"], remarks, strict=False)


def source_lines(site: Document) -> dict[int, str]:
    """By number."""
    source = "\n".join(plain(line.expandtabs(4).rstrip()) for line in site["source"])
    return dict(enumerate(textwrap.dedent(source).rstrip().splitlines(), site["source_start"]))


def _excerpt(site: Document, remark: str) -> Text:
    lines = source_lines(site)
    digits = len(str(max(lines, default=0)))
    text = Text.assemble((f"{'':{digits + 1}}--> ", _GUTTER), plain(frame(site)))
    if site["line"] not in lines:
        return text.append(plain(f": {remark}") if remark else "")
    for number, line in lines.items():
        text.append(f"\n {number:>{digits}} |", _GUTTER)
        text.append(f" {line}".rstrip(), "bold" if number == site["line"] else "")
        if number == site["line"]:
            code = line.lstrip()
            text.append(f"\n {'':{digits}} | ", _GUTTER)
            carets = " " * (len(line) - len(code)) + "^" * Text(code).cell_len
            text.append(f"{carets} {plain(remark)}".rstrip(), "bold red")
    return text


def _cause_rows(incident: Document) -> Iterator[Row]:
    evidence = incident["evidence"]
    overflowed = evidence["divergence"] and incident["kind"] == "nonfinite"
    yield "overflow" if overflowed else "cause", [brief.cause(incident)]
    yield "operands", [_operand(operand) for operand in evidence["operands"]]
    batch = [
        evidence["argument"],
        evidence["samples"] and numbered("sample", evidence["samples"]),
        "" if evidence["micro_batch"] is None else f"micro-batch {evidence['micro_batch']}",
    ]
    yield "batch", [", ".join(filter(None, batch))]
    yield "rows", [", ".join(brief.rows(incident))]
    if evidence["optimizer_state"]:
        yield "state", [f"the optimizer's {evidence['optimizer_state']}"]
    saved, current = evidence["saved_version"], evidence["current_version"]
    if saved is not None and current is not None:
        yield "version", [f"{saved} when it was saved, {current} when it was needed"]
    if (error := evidence["relative_error"]) is not None:
        yield "error", [f"{error:,.2f} times the size of the right gradient"]
    yield "path", [" -> ".join(evidence["path"])]
    yield "parameters", [listed(evidence["parameters"], evidence["parameter_count"])]
    yield "stack", stack_lines(evidence["stack"])


def _operand(operand: Document) -> str:
    facts = [f"{operand['dtype']}{operand['shape']}"]
    if operand["min"] is not None and operand["max"] is not None:
        low, high = f"{operand['min']:.4g}", f"{operand['max']:.4g}"
        facts.append(f"equal to {low}" if low == high else f"from {low} to {high}")
    counts = (("zeros", "zero"), ("nans", "NaN"), ("infs", "Inf"))
    facts += [counted(operand[key], noun) for key, noun in counts if operand[key]]
    return (f"{operand['name']}: " if operand["name"] else "") + ", ".join(facts)


def _spread_rows(incident: Document) -> Iterator[Row]:
    evidence = incident["evidence"]
    if not brief.is_alone(incident):
        yield "ranks", [_ranks(incident)]
    yield "position", [_position(each) for each in incident["origin_positions"][:_POSITIONS]]
    if evidence["waited_seconds"] is not None:
        outcome = ", and then the collective failed" if evidence["collective_failed"] else ""
        outcome = ", and then training went on" if incident["resolved"] else outcome
        yield "waited", [f"{evidence['waited_seconds']:.0f} s{outcome}"]
    if incident["count"] > 1:
        last = {"step": incident["last_step"], "global_step": incident["last_global_step"]}
        name = brief.step_names(incident, [last])
        yield "steps", [f"{incident['count']:,} touched" + (f", up to {name}" if name else "")]
    if incident["recurrence_count"]:
        times = counted(incident["recurrence_count"], "more time")
        steps = brief.step_names(incident, incident["recurrences"])
        first = "first " if incident["recurrence_count"] > len(incident["recurrences"]) else ""
        yield "recurred", [times + (f", {first}at {steps}" if steps else "")]
    later = incident["repeated_in"]
    yield "restarts", [f"it came back in {numbered('attempt', later)}"] if later else []
    yield "restarts", brief.repeat_lines(incident)
    yield "grad norm", _norms(evidence)
    if evidence["loss_scale"]:
        yield "loss scale", [f"{evidence['loss_scale']:g}"]
    if evidence["local_max"] is not None and incident["cause"]["phase"] == "reduce":
        yield "largest", [f"{evidence['local_max']:.4g} in this rank's finite gradient"]


def _ranks(incident: Document) -> str:
    origins, others = incident["origin_ranks"], incident["received_ranks"]
    stall = incident["kind"] == "rank_stall"
    parts = []
    if origins:
        parts.append(f"{'held up by' if stall else 'born on'} {numbered('rank', origins)}")
    elif incident["kind"] != "scaler_overflow":
        parts.append("no rank is named as the origin")
    if others:
        hidden = incident["received_count"] - len(others)
        named = counted(incident["received_count"], "rank") if hidden else numbered("rank", others)
        waited = stall or incident["kind"] == "collective_mismatch"
        parts.append(f"{named} {'waited' if waited else 'only received it'}")
    return "; ".join(parts)


def _position(position: Document) -> str:
    """Such as `rank 5 is replica 1, stage 2`."""
    cuts = {
        "replica": [position["replica"]],
        "shard": [position["shard"]],
        "stage": position["stages"],
        "tensor-parallel part": [position["part"]],
    }
    named = (numbered(noun, at) for noun, at in cuts.items() if at and None not in at)
    return f"rank {position['rank']} is {', '.join(named)}"


def _norms(evidence: Document) -> list[str]:
    history = evidence["norm_history"][-_PLOTTED_STEPS:]
    known = [norm for norm in history if norm is not None]
    lines = []
    if known:
        span = f"{min(known):.3g} to {max(known):.3g}"
        lines.append(f"{sparkline(history)}  {span} in the {counted(len(history), 'step')} before")
    if evidence["norm"] is not None and evidence["usual_norm"] is not None:
        lines.append(f"{evidence['norm']:.3g} in this step, {evidence['usual_norm']:.3g} usually")
    return lines


def sparkline(values: Sequence[float | None]) -> str:
    """Bars on a logarithmic scale, with a dot where a value is unknown."""
    logs = [math.log(value) for value in values if value is not None and value > 0]
    low = min(logs, default=0.0)
    # A flat history must not be stretched to look wild.
    span = max(max(logs, default=0.0) - low, math.log(2))

    def bar(value: float | None) -> str:
        if value is None:
            return "·"
        return _BARS[round((math.log(value) - low) / span * (len(_BARS) - 1)) if value > 0 else 0]

    return "".join(map(bar, values))


def without_sparkline(line: str) -> str:
    return line.lstrip(f"{_BARS}· ")


def _next_rows(incident: Document, replay: Sequence[str]) -> Iterator[Row]:
    verdict = incident["verdict"]
    if incident["diagnosing"]:
        yield "verdict", ["none yet: the diagnosis has not finished"]
    elif verdict:
        yield "verdict", [f"{verdict}: {_VERDICTS[verdict]}" if verdict in _VERDICTS else verdict]
    yield "seen to", [brief.acknowledgement(incident)]
    yield "weights", weights_lines(incident)
    yield "onset", onset_lines(incident)
    yield "checkpoint", [*checkpoint_lines(incident), *brief.checkpoint_lines(incident)]
    yield "replay", replay
    job = dict(incident["job"])
    arguments, commit, _ = (job.pop(each, "") for each in ("arguments", "commit", "command"))
    yield "job", [", ".join(f"{key} {value}" for key, value in job.items())]
    yield "arguments", [arguments]
    yield "commit", [commit]


def _lay_out(rows: Sequence[Row], width: int) -> Iterator[Text]:
    room = max(30, width - _LABEL_WIDTH - 2)
    for label, entries in rows:
        wrapped = [
            line
            for entry in entries
            for line in textwrap.wrap(
                plain(entry),
                # A command is to be copied, so it stays on one line.
                len(plain(entry)) if entry.startswith("gradaudit replay ") else room,
                break_long_words=False,
                break_on_hyphens=False,
            )
        ]
        for index, line in enumerate(wrapped):
            yield Text.assemble((f"  {'' if index else label:<{_LABEL_WIDTH}}", "bold cyan"), line)
