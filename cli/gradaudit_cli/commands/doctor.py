"""`gradaudit doctor`."""

import click

from gradaudit_cli.commands.flags import json_flag, print_json
from gradaudit_cli.render.text import plain


@click.command(
    epilog="""\b
Examples:
  gradaudit doctor
  srun --gpus 2 gradaudit doctor --json""",
)
@json_flag
def doctor(as_json: bool) -> int:
    """Check what works on this machine.

    It plants faults in a tiny two-rank job, on GPUs where there are any. Exits 1 if a check fails.
    """
    from gradaudit_cli.doctor.examination import examine

    examination = examine()
    if as_json:
        print_json(examination.document())
    else:
        click.echo("\n".join(map(plain, examination.lines())))
    return 0 if examination.healthy else 1
