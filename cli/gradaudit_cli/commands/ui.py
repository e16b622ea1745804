"""`gradaudit ui`."""

import os
from typing import Any

import click
from click.core import ParameterSource

from gradaudit_cli.client import credentials_from_env
from gradaudit_cli.commands.flags import source_flags, ui_url_flag
from gradaudit_cli.source import Source
from gradaudit_cli.ui import require_libraries


@click.command(
    epilog="""\b
Examples:
  gradaudit ui
  gradaudit ui --auditor auditor:7070 --ui-url https://hub.example/proxy/7071/
  gradaudit ui --listen 0.0.0.0:7071 --tls-cert tls.crt --tls-key tls.key""",
)
@source_flags
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:7071",
    show_default=True,
    help="Where browsers connect. Port 0 picks a free one, as does the default if it is taken.",
)
@ui_url_flag("Where people reach the pages, if that is through a proxy.")
@click.option(
    "--tls-cert",
    metavar="FILE",
    envvar="GRADAUDIT_TLS_CERT",
    type=os.path.expanduser,
    help="The certificate chain, in PEM.",
)
@click.option(
    "--tls-key",
    metavar="FILE",
    envvar="GRADAUDIT_TLS_KEY",
    type=os.path.expanduser,
    help="Its private key, in PEM.",
)
@click.option(
    "--insecure",
    is_flag=True,
    envvar="GRADAUDIT_INSECURE",
    help="Make no token on loopback, and listen off loopback without TLS and the reading token.",
)
def ui(source: Source, **settings: Any) -> None:
    """Serve pages that show runs, layers and incidents. They change nothing.

    On loopback, open the address that it prints, which holds a token. If GRADAUDIT_READ_TOKEN is
    set, a browser can give that as its password, with any user name. Off loopback it must.
    """
    require_libraries("`gradaudit ui`")
    credentials_from_env(reading=True)  # for its one-line errors
    from gradaudit_cli.ui.server import Settings, serve
    from gradaudit_protos.connect import read_secret

    typed = click.get_current_context().get_parameter_source("listen") != ParameterSource.DEFAULT
    token = read_secret("GRADAUDIT_READ_TOKEN")
    serve(source, Settings(token=token, any_port=not typed, **settings))
