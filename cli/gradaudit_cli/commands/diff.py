"""`gradaudit diff`."""

import click

from gradaudit_cli.commands.flags import json_flag, print_json, source_flags
from gradaudit_cli.render.text import say
from gradaudit_cli.run_names import newest_run
from gradaudit_cli.source import Source


@click.command(
    epilog="""\b
Examples:
  gradaudit diff last-good latest
  gradaudit diff 'llama#7f3a9c21' 'llama#0c41d2e9' --json""",
)
@click.argument("one", metavar="RUN")
@click.argument("other", metavar="RUN")
@source_flags
@json_flag
def diff(one: str, other: str, source: Source, as_json: bool) -> None:
    """Say where two runs part, and how they were started.

    It names the first step and layer at which they differ by more than their noise. RUN is a
    name, a pattern, NAME#ID or `latest`. Where it fits several runs, the newest is taken, and the
    same RUN twice takes the newest two.
    """
    from gradaudit_cli.comparing.comparison import compare
    from gradaudit_cli.render.comparison import comparison_lines

    say(*source.gaps())
    with source.open() as queries:
        second = newest_run(queries, other)
        first = newest_run(queries, one, rather_than=second["id"])
        found = compare(queries, first, second, source.job_dir).document
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(comparison_lines(found)))
