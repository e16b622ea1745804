"""What the command needs in order to talk to an auditor."""

import os
from typing import TYPE_CHECKING

from gradaudit_cli.errors import USAGE_STATUS, Failure

if TYPE_CHECKING:
    from gradaudit_protos.connect import Credentials


def quieten_grpc() -> None:
    """Call before gRPC is imported, and after a job's environment has been copied."""
    # It logs each failed handshake, which the commands report once in their own words.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # No child of this process uses gRPC, and its fork handlers can hang.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


def credentials_from_env(*, reading: bool) -> "Credentials":
    quieten_grpc()
    from gradaudit_protos.connect import Credentials

    try:
        return Credentials.from_env(reading=reading)
    except OSError as error:
        reason = f"cannot read the token in {error.filename}: {error.strerror}"
    except UnicodeError:
        reason = "a token file must hold one line of printable ASCII"
    except ValueError as error:
        reason = str(error)
    raise Failure(reason, USAGE_STATUS)
