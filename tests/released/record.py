"""Records what the installed gradaudit writes and answers. README.md says how to run it."""

import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from cli.harness import GRADAUDIT, background, environment, gradaudit, query
from gradaudit_protos.kinds import KINDS
from released import interface

FAULTS = (*KINDS, "not_reproduced", "by_hand")
HERE = Path.cwd()


def launch(fault: str, *arguments: str, host: str = "node-17") -> subprocess.Popen[bytes]:
    command = [GRADAUDIT, "run", "--name", fault, "--on-nonfinite", "skip", "--stall-seconds", "3"]
    command += [*arguments, "--local-addr", "127.0.0.1", "train.py", fault]
    return subprocess.Popen(command, env=environment(GRADAUDIT_HOST=host))


def record_shared_auditor(output: Path) -> None:
    """Every fault on three ranks, and the metrics that it led to."""
    command = [GRADAUDIT, "serve", "--dir", "audit", "--listen", "127.0.0.1:0"]
    with background(HERE, [*command, "--metrics", "127.0.0.1:0"]) as server:
        server.wait_for("listening on")
        auditor, metrics = re.findall(r"on ([^\s,]+)", server.stderr)
        for fault in FAULTS:
            flags = ("--auditor", auditor, "--dir", "audit")
            launch(fault, *flags, "--standalone", "--nproc-per-node", "3").wait()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = opener.open(metrics).read().decode().splitlines(keepends=True)
        (output / "metrics.txt").write_text("".join(each for each in lines if "gradaudit_" in each))
        server.process.terminate()
        server.finish()
    (database,) = HERE.glob("audit/store/*.db")
    write_json(output / "database.json", answers("--db", database))
    keep(HERE / "audit", output / "audit")


def record_exports(output: Path) -> None:
    """The reproduced NaN of the shared auditor, in each form that `export` writes."""
    found = query(HERE, "incidents", "--dir", "audit")
    (incident,) = (each for each in found if each["verdict"] == "reproduced")
    (output / "exports").mkdir()
    for suffix, flags in (("txt", ()), ("zip", ("--tensors",)), ("html", ("--html",))):
        name = f"incident.{suffix}"
        arguments = ("export", incident["id"], "--dir", "audit", *flags, "--output", name)
        gradaudit(HERE, *arguments).check_returncode()
        shutil.copy(name, output / "exports")


def record_two_nodes(output: Path) -> None:
    """A drift that neither node's embedded auditor sees, so that only their files together do."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ("--dir", "two-nodes", "--nnodes", "2", "--master-port", str(port))
    nodes = [
        launch("replica_drift", *flags, "--node-rank", rank, "--nproc-per-node", size, host=host)
        for rank, size, host in (("0", "2", "node-17"), ("1", "1", "node-18"))
    ]
    for node in nodes:
        node.wait()
    write_json(output / "two-nodes.json", answers("--dir", "two-nodes"))
    keep(HERE / "two-nodes", output / "two-nodes")


def record_spool(output: Path) -> None:
    """Every fault on two ranks whose auditor is away, and what `deliver` makes of them."""
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        flags = ("--auditor", f"127.0.0.1:{refusing.getsockname()[1]}", "--dir", "undelivered")
        for fault in FAULTS:
            launch(
                fault, *flags, "--capsule-mb", "0", "--standalone", "--nproc-per-node", "2"
            ).wait()
    keep(HERE / "undelivered", output / "undelivered")
    gradaudit(HERE, "deliver", "--dir", "undelivered").check_returncode()
    write_json(output / "delivered.json", answers("--dir", "undelivered"))


def record_interface(output: Path) -> None:
    (output / "descriptors.bin").write_bytes(interface.descriptors().SerializeToString())
    described = {
        "commands": interface.commands(),
        "agent_variables": interface.agent_variables(),
        "python_names": interface.python_names(),
    }
    write_json(output / "interface.json", described)


def answers(*source: object) -> dict[str, object]:
    found = {name: query(HERE, name, *source) for name in ("runs", "incidents", "hosts")}
    # `show` gives the objects of `incidents`, so they are kept once.
    for incident in found["incidents"]:
        assert query(HERE, "show", incident["id"], *source) == incident
    return found


def keep(folder: Path, copy: Path) -> None:
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.lock", ".gitignore"))


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    release = Path(sys.argv[1])
    shutil.copy(release / "train.py", HERE)
    record_interface(release)
    record_shared_auditor(release)
    record_exports(release)
    record_two_nodes(release)
    record_spool(release)
