"""`gradaudit run`, `gradaudit exec` and `gradaudit check`."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from gradaudit.options import ACTIONS, SPIKE_ACTIONS, OptionError, Options, disabled
from gradaudit.run_dir.launch import Launch, default_run_id, default_run_name
from gradaudit_cli.commands.flags import ui_url_flag
from gradaudit_cli.commands.values import UserPath, web_address
from gradaudit_cli.errors import USAGE_STATUS, Failure
from gradaudit_cli.tensorboard_events import check_folder
from gradaudit_cli.wrapper.job import become, exit_like
from gradaudit_cli.wrapper.torchrun import ONE_PROCESS, find_script, guess_script, torchrun_command

Command = TypeVar("Command", bound=Callable[..., Any])
_STEPS = "20"

# The placeholder and the meaning of each field of `Options` that is a flag.
_AGENT_HELP = {
    "auditor": (
        "HOST:PORT",
        "Where agents report; of a comma-separated list, each run picks one."
        " Without it the wrapper starts an embedded auditor.",
    ),
    "name": ("RUN", "The run's name. Without it, the scheduler's job, else script and time."),
    "run_id": (
        "ID",
        "Launches with one id are attempts of one run. Without it, the scheduler's job decides,"
        " else each launch is a new run.",
    ),
    "dir": ("PATH", "Holds the embedded store, the spool and capsules. It may be shared."),
    "on_nonfinite": (
        "|".join(ACTIONS),
        "`report` changes nothing, `skip` drops the step on all ranks, and `stop` ends the job"
        " before the weights change.",
    ),
    "on_spike": (
        "|".join(SPIKE_ACTIONS),
        "`skip` drops a step whose gradient spikes on all ranks, before the weights change.",
    ),
    "max_skips": ("N", "Under `skip`, stop the job after this many skipped steps in a row."),
    "deep_every": ("N", "Deep-audit the first two steps and every Nth. 1: every step. 0: none."),
    "stall_seconds": ("S", "How long peers may wait for a rank before that is an incident."),
    "diagnose_seconds": ("S", "How long a rank may spend on replaying a faulty step."),
    "capsule_mb": ("MB", "The most that one capsule may hold."),
    "capsules_total_mb": ("MB", "The most that all capsules under --dir may hold."),
    "ignore": (
        "KIND[:PATTERN]",
        "Do not report this kind, or only not for the parameters and modules that match."
        " May be repeated.",
    ),
}


def _job_options(command: Command) -> Command:
    options: list[Callable[[Any], Any]] = []
    for field in (each for each in dataclasses.fields(Options) if each.name in _AGENT_HELP):
        metavar, meaning = _AGENT_HELP[field.name]
        default = f"  [default: {field.default}]" if field.default != "" else ""
        flag = f"--{field.name.replace('_', '-')}"
        many = field.name == "ignore"
        options.append(click.option(flag, metavar=metavar, help=meaning + default, multiple=many))
    options += [
        click.option(
            "--report",
            metavar="FILE",
            envvar="GRADAUDIT_REPORT",
            type=UserPath(dir_okay=False, readable=False),
            help="When the job ends, however it ends, write its incidents there as a JSON array."
            " It is empty only if every rank confirmed that it found nothing.",
        ),
        click.option(
            "--fail-on",
            envvar="GRADAUDIT_FAIL_ON",
            type=click.Choice(("error", "warning"), case_sensitive=False),
            help="Exit with status 87 if the job succeeds, and has an incident of at least this"
            " severity or an unknown outcome.",
        ),
        click.option(
            "--on-incident",
            metavar="CMD",
            envvar="GRADAUDIT_ON_INCIDENT",
            help="A shell command to run once for each error, with its JSON on standard input.",
        ),
        click.option(
            "--webhook",
            metavar="URL",
            envvar="GRADAUDIT_WEBHOOK",
            type=web_address,
            help="Post each error there once, as JSON with a `text` that Slack shows.",
        ),
        ui_url_flag("Where people reach `gradaudit ui`. A post then links to the incident's page."),
        click.option(
            "--tensorboard",
            metavar="DIR",
            envvar="GRADAUDIT_TENSORBOARD",
            type=UserPath(file_okay=False),
            help="Write the layers' history and the incidents there as an event file.",
        ),
        click.option(
            "--metrics",
            metavar="HOST:PORT",
            envvar="GRADAUDIT_METRICS",
            help="Have the embedded auditor serve Prometheus metrics there, on loopback only.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
    epilog="""\b
Examples:
  gradaudit run --standalone --nproc-per-node 8 train.py --lr 3e-4
  gradaudit run --on-nonfinite stop --report incidents.json --nproc-per-node 8 train.py
  gradaudit run --auditor auditor:7070 --nnodes 4 --rdzv-endpoint node-0 train.py""",
)
@_job_options
@click.argument(
    "arguments", metavar="TORCHRUN_ARGUMENTS SCRIPT [ARGUMENTS]", nargs=-1, type=click.UNPROCESSED
)
def run(arguments: tuple[str, ...], **flags: Any) -> None:
    """Run torchrun, with an agent in every rank.

    Options come before torchrun's arguments. Each is also an environment variable:
    --deep-every is GRADAUDIT_DEEP_EVERY.
    """
    if not arguments:
        raise Failure("give torchrun's arguments and a script; see --help", USAGE_STATUS)
    script = find_script(arguments, [f"--{name.replace('_', '-')}" for name in flags])
    # With no arguments torchrun takes one fixed port, which a second job on the machine would want.
    alone = ONE_PROCESS if arguments[0] == script and "MASTER_ADDR" not in os.environ else ()
    _wrap([*torchrun_command(), *alone, *arguments], script, **flags)


@click.command(
    "exec",
    context_settings={"allow_interspersed_args": False},
    epilog="""\b
Examples:
  gradaudit exec -- accelerate launch train.py
  gradaudit exec --on-nonfinite skip -- python train_with_lightning.py""",
)
@_job_options
@click.argument("command", metavar="-- LAUNCHER [ARGUMENTS]", nargs=-1, type=click.UNPROCESSED)
def exec_(command: tuple[str, ...], **flags: Any) -> None:
    """Run any launcher, with an agent in every rank.

    Each option is also an environment variable: --deep-every is GRADAUDIT_DEEP_EVERY.
    """
    if not command:
        raise Failure("give a launcher and its arguments after --; see --help", USAGE_STATUS)
    _wrap(command, guess_script(command), **flags)


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog="""\b
Examples:
  gradaudit check -- python train.py
  gradaudit check --steps 50 -- torchrun --standalone --nproc-per-node 2 train.py""",
)
@click.option("--steps", metavar="N", help=f"End the job after N updates.  [default: {_STEPS}]")
@_job_options
@click.argument("command", metavar="-- LAUNCHER [ARGUMENTS]", nargs=-1, type=click.UNPROCESSED)
def check(command: tuple[str, ...], **flags: Any) -> None:
    """Run a job's first steps, and test whether its gradients are right.

    It lists each check as passed, failed or not run. The status is 0 if all that ran passed,
    87 if not, and the job's own if that failed. --deep-every is 3 unless it is given.
    """
    if not command:
        raise Failure("give a launcher and its arguments after --; see --help", USAGE_STATUS)
    for name, usual in (("steps", _STEPS), ("deep_every", "3"), ("fail_on", "warning")):
        flags[name] = flags[name] or os.environ.get(f"GRADAUDIT_{name.upper()}") or usual
    _wrap(command, guess_script(command), check=True, **flags)


def _wrap(
    command: Sequence[str],
    script: str,
    *,
    check: bool = False,
    steps: str = "0",
    fail_on: str | None,
    report: Path | None,
    on_incident: str | None,
    webhook: str | None,
    ui_url: str,
    tensorboard: Path | None,
    metrics: str | None,
    ignore: tuple[str, ...],
    **agent_flags: str | None,
) -> NoReturn:
    if disabled() and check:
        raise Failure("nothing can be checked while GRADAUDIT_DISABLE is set", USAGE_STATUS)
    # Inside the command of `gradaudit replay`, the agent is there already.
    if disabled() or ((launch := Launch.from_env()) and launch.replay_request.exists()):
        become(command)
    from gradaudit_cli.wrapper.supervisor import WrapperConfig, supervise

    try:
        options = Options.from_env(
            os.environ, ignore=ignore or None, check=check, steps=steps, **agent_flags
        )
    except OptionError as error:
        raise Failure(str(error), USAGE_STATUS) from None
    if check and not options.steps:
        raise Failure("steps must be 1 or more", USAGE_STATUS)
    name = options.name or default_run_name(script)
    run_id = options.run_id or default_run_id(name, script=script)
    options = dataclasses.replace(options, name=name, run_id=run_id)
    if tensorboard:
        check_folder(tensorboard)
    config = WrapperConfig(
        options=options,
        fail_on=fail_on,
        report=report,
        on_incident=on_incident,
        webhook=webhook,
        ui_url=ui_url,
        tensorboard=tensorboard,
        metrics=metrics,
    )
    exit_like(supervise(command, config))
