"""The `gradaudit` command."""

import atexit
import gc
import os
import signal
import sys

import click

from gradaudit.options import disabled, misspelt_variables
from gradaudit_auditor.errors import AuditorError
from gradaudit_cli.commands.acknowledge import acknowledge
from gradaudit_cli.commands.clean import clean
from gradaudit_cli.commands.deliver import deliver
from gradaudit_cli.commands.diff import diff
from gradaudit_cli.commands.doctor import doctor
from gradaudit_cli.commands.incident import export, keep, replay, show
from gradaudit_cli.commands.layers import layers
from gradaudit_cli.commands.lists import hosts, incidents, runs
from gradaudit_cli.commands.run import check, exec_, run
from gradaudit_cli.commands.serve import serve
from gradaudit_cli.commands.ui import ui
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.text import say


@click.group(
    commands=[
        *(run, exec_, check, serve, runs, incidents, show, layers, diff, hosts, ui),
        *(acknowledge, export, replay, keep, clean, deliver, doctor),
    ],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Examples:
  gradaudit run --standalone --nproc-per-node 8 train.py
  gradaudit incidents
  gradaudit show 7f3a9c21""",
)
@click.version_option(package_name="gradaudit", message="gradaudit %(version)s")
@click.pass_context
def gradaudit(context: click.Context) -> None:
    """Name the rank, step and line behind bad gradients in distributed PyTorch."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
    elif not disabled():
        say(*misspelt_variables(os.environ))


def main() -> None:
    # A quarter of a query's time would go to collecting among what its imports made.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    sys.exit(exit_status(sys.argv[1:]))


def exit_status(arguments: list[str]) -> int:
    """Run one command. Whatever the user can put right becomes one line."""
    try:
        status = gradaudit.main(arguments, prog_name="gradaudit", standalone_mode=False)
        if sys.stdout is not None:
            sys.stdout.flush()
    except click.ClickException as error:
        say(" ".join(error.format_message().split()))
        return error.exit_code
    except click.Abort:
        return 128 + signal.SIGINT
    except Failure as error:
        say(str(error))
        return error.status
    except AuditorError as error:
        say(str(error))
        return 1
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 1
    return status if isinstance(status, int) else 0
