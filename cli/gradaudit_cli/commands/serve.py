"""`gradaudit serve`."""

import dataclasses
import logging
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from gradaudit.options import parse_word
from gradaudit.run_dir.files import write_atomically
from gradaudit_auditor.config import Limits, ServerConfig
from gradaudit_cli.client import credentials_from_env
from gradaudit_cli.commands.flags import ui_url_flag
from gradaudit_cli.commands.values import UserPath, one_of, parse_days
from gradaudit_cli.errors import USAGE_STATUS, Failure
from gradaudit_cli.render.text import say
from gradaudit_protos.own_tokens import Purpose, token_file

_DEFAULTS = ServerConfig(db="")
_DEFAULT_METRICS = ("127.0.0.1", 9470)
_LIMIT_NAMES = [field.name.replace("_", "-") for field in dataclasses.fields(Limits)]


def _setting(flag: str, **details: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    variable = f"GRADAUDIT_{flag.removeprefix('--').replace('-', '_').upper()}"
    return click.option(flag, envvar=variable, show_default="default" in details, **details)


@click.command(
    epilog="""\b
Examples:
  gradaudit serve
  gradaudit serve --listen 0.0.0.0:7070 --metrics 0.0.0.0:9470 --tls-cert tls.crt --tls-key tls.key
  gradaudit serve --db postgresql://gradaudit@db/gradaudit --limit runs=1024""",
)
@_setting(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:7070",
    help="Where agents and queries connect. Port 0 picks a free one.",
)
@_setting(
    "--metrics",
    metavar="HOST:PORT",
    default="{}:{}".format(*_DEFAULT_METRICS),
    help="Where Prometheus scrapes /metrics, or `off`.",
)
@_setting(
    "--db",
    metavar="PATH|URL",
    help="A SQLite file or a postgresql:// URL. Without it, a file of the store under --dir.",
)
@_setting(
    "--dir",
    metavar="PATH",
    default=".gradaudit",
    type=UserPath(),
    help="Holds the store when there is no --db.",
)
@_setting(
    "--tls-cert", metavar="FILE", type=os.path.expanduser, help="The certificate chain, in PEM."
)
@_setting("--tls-key", metavar="FILE", type=os.path.expanduser, help="Its private key, in PEM.")
@_setting(
    "--insecure",
    is_flag=True,
    help="Make no tokens, and listen off loopback without TLS and both tokens.",
)
@_setting(
    "--retention-days",
    metavar="DAYS",
    type=str,
    default=_DEFAULTS.retention_days,
    help="Delete a run this long after its last report. 0 keeps runs for ever.",
)
@_setting(
    "--limit",
    metavar="NAME=VALUE",
    multiple=True,
    help=f"Change one of {', '.join(_LIMIT_NAMES)}. May be repeated.",
)
@ui_url_flag("Where people reach `gradaudit ui`. Alerts then link to the incident's page.")
@click.option(
    "--address-file",
    metavar="FILE",
    type=UserPath(dir_okay=False),
    help="Write HOST:PORT there once the auditor listens.",
)
@click.option("--wrapper-pid", type=int, hidden=True)
def serve(
    *,
    db: str | None,
    dir: Path,
    metrics: str,
    retention_days: str,
    limit: tuple[str, ...],
    address_file: Path | None,
    wrapper_pid: int | None,
    **settings: Any,
) -> None:
    """Run an auditor for many jobs.

    Agents must present GRADAUDIT_TOKEN and queries GRADAUDIT_READ_TOKEN, where these are set.
    Either may be a file instead, named by GRADAUDIT_TOKEN_FILE or GRADAUDIT_READ_TOKEN_FILE.
    With neither, it makes tokens that only your own jobs and queries on this machine find.
    """
    if wrapper_pid is not None:
        from gradaudit_cli.wrapper.embedded import end_with_wrapper

        end_with_wrapper(wrapper_pid)
    limits, days = _limits(limit), parse_days("--retention-days", retention_days)
    metrics = parse_word(metrics, ["off"])
    report_token = credentials_from_env(reading=False).token
    credentials_from_env(reading=True)  # for its one-line errors
    from gradaudit_auditor import server
    from gradaudit_auditor.access import Endpoint
    from gradaudit_cli.store import database_to_write, folder_meant
    from gradaudit_protos.connect import read_secret

    config = ServerConfig(
        db="",
        metrics=_metrics_address(metrics),
        report_token=report_token,
        read_token=read_secret("GRADAUDIT_READ_TOKEN"),
        retention_days=days,
        limits=limits,
        **settings,
    )

    made: dict[Purpose, str] = {}
    # Off loopback, clients are on other machines and must be given tokens.
    local = all(Endpoint.parse(each).loopback for each in (config.listen, config.metrics) if each)
    if local and not (config.report_token or config.read_token or config.insecure):
        made = {"report": secrets.token_urlsafe(), "read": secrets.token_urlsafe()}
        config = dataclasses.replace(config, report_token=made["report"], read_token=made["read"])
    token_files: list[Path] = []

    def on_ready(addresses: server.Addresses) -> None:
        token_files.extend(_keep_tokens(made, addresses.listen))
        url = f"{addresses.metrics_scheme}://{addresses.metrics}/metrics"
        scraped = f", metrics on {url}" if addresses.metrics else ""
        say(f"listening on {addresses.listen}{scraped}")
        if token_files:
            say(f"only you may report and query; the reading token is in {token_files[-1]}")
        if addresses.metrics is None and metrics != "off":
            say(f"serving no metrics, since {metrics} is in use; give another with --metrics")
        if address_file:
            write_atomically(address_file, addresses.listen.encode())

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gradaudit_auditor").setLevel(logging.INFO)
    with database_to_write(os.path.expanduser(db or ""), folder_meant(dir)) as target:
        try:
            server.serve(dataclasses.replace(config, db=target), on_ready)
        finally:
            for path in token_files:
                path.unlink(missing_ok=True)


def _keep_tokens(tokens: Mapping[Purpose, str], listen: str) -> list[Path]:
    """Write them where this user's jobs and queries look. Return the files."""
    files = {token_file(int(listen.rpartition(":")[2]), each): tokens[each] for each in tokens}
    try:
        for path, token in files.items():
            write_atomically(path, token.encode())
    except OSError as error:
        raise Failure(
            f"cannot keep its tokens in {path.parent}: {error.strerror}; set XDG_STATE_HOME or"
            " GRADAUDIT_TOKEN, or pass --insecure"
        ) from None
    return list(files)


def _metrics_address(address: str) -> str | None:
    """A busy port is an error only if it was asked for."""
    if click.get_current_context().get_parameter_source("metrics") is ParameterSource.DEFAULT:
        try:
            socket.create_server(_DEFAULT_METRICS).close()
        except OSError:
            return None
    return None if address == "off" else address


def _limits(pairs: tuple[str, ...]) -> Limits:
    changes: dict[str, Any] = {}
    for pair in pairs:
        name, _, text = map(str.strip, pair.partition("="))
        name = one_of(_LIMIT_NAMES, "--limit", name)
        if not text.isdecimal() or int(text) == 0:
            raise Failure(f"--limit {name} must be 1 or more, not {text!r}", USAGE_STATUS)
        changes[name.replace("-", "_")] = int(text)
    return Limits(**changes)
