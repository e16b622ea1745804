"""Rewrites the generated parts of the reference page from the command's own definitions.

Each part lies between `<!-- gradaudit NAME -->` and `<!-- end -->`.
"""

import inspect
import re
import sys
from pathlib import Path

import click

from gradaudit.options import Options
from gradaudit_cli.main import gradaudit

PART = re.compile(r"(<!-- gradaudit (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# `Options` reads these itself.
AGENT_VARIABLES = {name.removeprefix("GRADAUDIT_").lower(): name for name in Options().to_env()}


def describe(name: str) -> str:
    command = gradaudit.commands[name]
    context = click.Context(command)
    usage = " ".join(["gradaudit", name, *command.collect_usage_pieces(context)])
    lines = ["```", usage, "```", "", inspect.cleandoc(command.help or "")]
    options = [param for param in command.params if isinstance(param, click.Option)]
    if name in ("exec", "check"):
        lines += ["", "It takes the options of `run`."]
        of_run = {param.name for param in gradaudit.commands["run"].params}
        options = [each for each in options if each.name not in of_run and not each.hidden]
    if options:
        lines += ["", "| Option | Variable | Default | Meaning |", "|---|---|---|---|"]
        lines += [row(option, context) for option in options if not option.hidden]
    return "\n".join(lines) + "\n"


def row(option: click.Option, context: click.Context) -> str:
    flags, text = option.get_help_record(context) or ("", "")
    default = re.search(r"\[default: ([^;\]]+)", text)
    meaning = (option.help or "").partition("  [default")[0]
    variable = AGENT_VARIABLES.get(option.name) if context.command.name == "run" else None
    variable = option.envvar or variable
    cells = [f"`{cell}`" if cell else "" for cell in (flags, variable, default and default[1])]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (*cells, meaning)) + " |"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(PART.sub(lambda part: part[1] + describe(part[2]) + part[3], page.read_text()))
