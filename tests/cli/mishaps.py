"""Runs a job through a combination of mishaps, and holds the outcome to the one rule."""

import contextlib
import json
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator
from itertools import combinations
from pathlib import Path

import psutil

from cli.harness import (
    GRADAUDIT,
    auditor,
    background,
    environment,
    has_ended,
    in_process,
    python,
    wait_until,
)
from cli.reporting_job import MOMENTS, STEP
from cli.stand_in import SUMMARY, batch, identity
from deploy.rig import check, unavailable
from gradaudit.report.spool import spooled_files
from gradaudit_auditor.offline import import_batches

MISHAPS = (
    "unwritable",
    "full",
    "size_limit",
    "damaged",
    "paused",
    "killed",
    "absent",
    "closed_pipe",
    "rank_dies",
    "wrapper_paused",
    "wrapper_killed",
)
# An auditor that is absent can be neither paused nor killed.
PAIRS = [
    pair
    for pair in combinations(MISHAPS, 2)
    if not ("absent" in pair and {"paused", "killed"} & set(pair))
]
JOB = [sys.executable, "-m", "cli.reporting_job"]
SIZE_LIMIT = ["sh", "-c", 'ulimit -f 64; exec "$@"', "-"]
CLOSED_PIPE = python("""
    import os, sys
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)
    os.execv(sys.argv[1], sys.argv[1:])
""")


def suggested_commands(output: str) -> list[str]:
    """Those that are ready to paste. `gradaudit check` needs the user's own command."""
    output = output.replace("`gradaudit check`", "")
    return re.findall(r"`((?:gradaudit|mv) [^`]+)`", output) + re.findall(r"more: (.+)", output)


def paste(command: str, folder: Path, **env: str) -> None:
    """As a shell would split it. It runs in this process, which spares starting Python."""
    program, *arguments = shlex.split(command)
    if program != "gradaudit":
        check("sh", "-c", command, cwd=folder)
        return
    result = in_process(folder, *arguments, **env)
    assert result.returncode == 0, f"{command}: {result.stderr}"


def damage_store(folder: Path, how: str) -> Path:
    """Leave this node's file, with an earlier run in it, cut or overwritten."""
    path = folder / "store" / f"{socket.gethostname()}.1.db"
    import_batches(path, [batch(identity(run_id="earlier", run_name="earlier"))])
    data = path.read_bytes()
    path.write_bytes({"half": data[: len(data) // 2], "empty": b"", "junk": b"junk" * 999}[how])
    return path


def embedded_auditor(wrapper) -> psutil.Process:
    def listening():
        for process in wrapper.descendants():
            with contextlib.suppress(psutil.Error):
                if "serve" in process.cmdline() and process.net_connections():
                    return process
        return None

    return wait_until(listening, "the embedded auditor")


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]
    if subprocess.run(mount, env=environment(), capture_output=True).returncode:
        unavailable("mounting a small disk needs root")
    try:
        yield
    finally:
        check("umount", "--lazy", folder)


def fill(folder: Path) -> None:
    with contextlib.suppress(OSError), (folder / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def _command_line(process: psutil.Process) -> list[str]:
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


def _check_report(folder: Path, said: str | None, faults: list, *, unknown: bool) -> list[dict]:
    """Hold the report, the pages and the output to each other. Return the report's errors."""
    report = json.loads((folder / "report.json").read_text())
    errors = [each for each in report if each["severity"] == "error"]
    assert [(each["origin_ranks"], each["step"]) for each in errors] == faults
    if faults:
        assert len((folder / "pages.jsonl").read_text().splitlines()) == 1
        assert said is None or SUMMARY in said
    if unknown:
        assert report
        assert all(each["unknown"] for each in report)
    if said is not None:
        assert ("no errors" in said) == (report == [])
        assert ("unknown: " in said) == any("unknown" in each for each in report)
    return errors


def play(tmp_path: Path, mishaps: Collection[str], seed: int, *, faulty: bool = True) -> None:
    """The seed picks the ranks, the moments, the damage and the kind of auditor."""
    chance = random.Random(f"{seed} {sorted(mishaps)}")
    origin, dying, moment = chance.randrange(2), chance.randrange(2), chance.choice(MOMENTS)
    full_at_start, how = chance.random() < 0.5, chance.choice(("half", "empty", "junk"))
    # Under a size limit the embedded auditor never listens, so there is none to pause or kill.
    hits_auditor = bool({"paused", "killed"} & set(mishaps))
    shared = hits_auditor and ("size_limit" in mishaps or chance.random() < 0.3)
    dies = "rank_dies" in mishaps
    found = faulty and not (dies and dying == origin and moment == "before")
    # A wrapper is killed before the fault, or once it has the finding.
    killed = "wrapper_killed" in mishaps
    late = killed and not dies and "wrapper_paused" not in mishaps and chance.random() < 0.5
    print(f"{late=} {origin=} {dying=} {moment=} {full_at_start=} {how=} {shared=} {found=}")

    folder = tmp_path / "my dir"
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        if {"unwritable", "full"} & set(mishaps):
            stack.enter_context(small_disk(folder))
        if "damaged" in mishaps:
            damage_store(folder, how)
        if "full" in mishaps and (full_at_start or "unwritable" in mishaps):
            fill(folder)
        if "unwritable" in mishaps:
            check("mount", "-o", "remount,ro", folder)
        source, server = ["--dir", str(folder)], None
        if shared:
            address, server = stack.enter_context(auditor(tmp_path))
        elif "absent" in mishaps:
            refusing = stack.enter_context(socket.socket())
            refusing.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{refusing.getsockname()[1]}"
        if remote := shared or "absent" in mishaps:
            source += ["--auditor", address]

        command = [*(SIZE_LIMIT if "size_limit" in mishaps else ())]
        command += CLOSED_PIPE if "closed_pipe" in mishaps else ()
        command += [GRADAUDIT, "exec", *source, "--name", "tv", "--report", "report.json"]
        command += ["--on-incident", "echo paging; cat >> pages.jsonl", "--", *JOB]
        command += ["--last-gate" if late else "--gate"]
        command += ["--faulty", origin] if faulty else ()
        command += ["--dies", dying, "--when", moment] if dies else ()
        with background(tmp_path, command) as wrapper:
            wait_until(lambda: wrapper.stdout.count("paused") == 2, "both ranks")
            if hits_auditor:
                victim = psutil.Process(server.process.pid) if server else embedded_auditor(wrapper)
            if "full" in mishaps and "unwritable" not in mishaps:
                fill(folder)
            if "paused" in mishaps:
                victim.suspend()
            if "killed" in mishaps:
                victim.kill()
            job = [each for each in wrapper.descendants() if JOB[-1] in _command_line(each)]
            if "wrapper_paused" in mishaps:
                wrapper.process.send_signal(signal.SIGSTOP)
            elif killed:
                wrapper.process.kill()
                wrapper.process.wait()
            if killed or "wrapper_paused" in mishaps:
                wrapper.process.stdin.close()
                wrapper.process.stdin = None
                wait_until(lambda: all(map(has_ended, job)), "the ranks to end by themselves")
                wrapper.process.send_signal(signal.SIGKILL if killed else signal.SIGCONT)
            assert wrapper.finish() == (-signal.SIGKILL if killed else 1 if dies else 0)
            said = wrapper.stderr

        if killed:
            assert not (tmp_path / "report.json").exists()
            assert "no errors" not in said
        else:
            told = None if "closed_pipe" in mishaps else said
            faults = [([origin], STEP)] * found
            errors = _check_report(tmp_path, told, faults, unknown=dies or remote)

        # Everything is put right, and the user does as the messages say.
        if "unwritable" in mishaps:
            check("mount", "-o", "remount,rw", folder)
        (folder / "filler").unlink(missing_ok=True)
        if remote:
            if server:
                server.process.kill()
                server.process.wait()
            else:
                refusing.close()
            stack.enter_context(auditor(tmp_path, "--listen", address))
        on_disk = bool(spooled_files(folder))
        was_printed = SUMMARY in said
        if "closed_pipe" in mishaps or killed:
            said = f"`{shlex.join(['gradaudit', 'deliver', *source])}`"
        for suggestion in suggested_commands(said):
            paste(suggestion, tmp_path)
        assert spooled_files(folder) == []

        def stored(what: str) -> list[dict]:
            result = in_process(tmp_path, what, *source, "--name", "tv", "--json")
            return json.loads(result.stdout or "[]")

        incidents = stored("incidents")
        if not killed:
            if on_disk or not ("not kept" in said or "closed_pipe" in mishaps):
                assert [each["id"] for each in incidents] == [each["id"] for each in errors]
        elif not {"unwritable", "full"} & set(mishaps):
            assert [each["origin_ranks"] for each in incidents] == [[origin]] * found
        elif not late:  # With neither a disk nor a wrapper, the rank's own output is left.
            assert was_printed == found
        for run in stored("runs"):
            assert not (run["complete"] and (dies or run["errors"] != found)), run
