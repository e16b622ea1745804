"""What `gradaudit diff` and its page say of two runs."""

import shlex

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import counted, plain


def comparison_lines(found: Document) -> list[str]:
    names = [run["label"] for run in found["runs"]]
    lines = [verdict(found), *(f"  {line}" for line in (*findings(found), *found["notes"])), ""]
    if not (rows := started_rows(found)):
        return [*map(plain, lines), "Nothing that is known of how they were started differs."]
    lines.append("They were started differently:")
    label_width, name_width = max(map(len, rows)), max(map(len, names))
    for label, values in rows.items():
        for shown, name, value in zip((label, ""), names, values, strict=True):
            lines.append(f"  {shown:<{label_width}}  {name:<{name_width}}  {value}")
    return list(map(plain, lines))


def verdict(found: Document) -> str:
    both = " and ".join(run["label"] for run in found["runs"])
    if not found["comparable"]:
        return f"{both} cannot be compared: {found['reason']}"
    if found["step"] is not None:
        where = "" if found["module"] is None else f", most of all in {_name(found['module'])}"
        return f"{both} part at step {found['step']:,}{where}"
    how = "are identical" if found["identical"] else "differ by no more than their noise"
    return f"{both} {how} in steps {found['first_step']:,} to {found['last_step']:,}"


def findings(found: Document) -> list[str]:
    lines = []
    if found["identical_until"] is not None and not found["identical"]:
        lines.append(f"their gradients are identical up to step {found['identical_until']:,}")
    if found["measure"] == "finite":
        sick = found["runs"][found["values"].index(False)]["label"]
        lines.append(f"a NaN or Inf reached the weights of {sick} in that step")
    elif found["measure"]:
        what = found["measure"].replace("_", " ")
        what += "" if found["module"] is None else f" of {_name(found['module'])}"
        pairs = zip(found["values"], found["runs"], strict=True)
        values = " and ".join(f"{value:.3g} in {run['label']}" for value, run in pairs)
        lines.append(f"sampled near step {found['sampled_step']:,}, the {what} is {values}")
        if found["layers_apart"] > 1:
            lines.append(
                f"{found['layers_apart']:,} of {counted(found['layers'], 'layer')} differ there by"
                " over half as much"
            )
    elif found["step"] is not None:
        lines.append("the gradient norm differs there, and no layer does by more than its noise")
    return lines


def started_rows(found: Document) -> dict[str, list[str]]:
    """Of the arguments, only the options that differ."""
    rows = dict(found["started"])
    if "arguments" in rows:
        ours, theirs = map(_options, rows["arguments"])
        if set(ours) != set(theirs):
            rows["arguments"] = [
                " ".join(option for option in own if option not in others)
                for own, others in ((ours, theirs), (theirs, ours))
            ]
    return {label: [value or "(none)" for value in values] for label, values in rows.items()}


def _options(arguments: str) -> list[str]:
    """Each flag with its values. A `name=value` stands by itself."""
    options: list[list[str]] = []
    for word in shlex.split(arguments):
        is_flag = word.startswith("-") and word.lstrip("-")[:1].isalpha()
        if is_flag or not options or "=" in word or not options[-1][0].startswith("-"):
            options.append([])
        options[-1].append(word)
    return list(map(shlex.join, options))


def _name(module: str) -> str:
    return module or "the root module"
