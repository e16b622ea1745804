"""Runs a job through a combination of mishaps, and holds the outcome to the one rule."""

import contextlib
import json
import random
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator
from itertools import combinations
from pathlib import Path

import psutil

from cli.harness import GRADAUDIT, auditor, background, environment, in_process, python, wait_until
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
    print(f"{origin=} {dying=} {moment=} {full_at_start=} {how=} {shared=} {found=}")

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
            unheard = stack.enter_context(socket.socket())
            unheard.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{unheard.getsockname()[1]}"
        if remote := shared or "absent" in mishaps:
            source += ["--auditor", address]

        command = [*(SIZE_LIMIT if "size_limit" in mishaps else ())]
        command += CLOSED_PIPE if "closed_pipe" in mishaps else ()
        command += [GRADAUDIT, "exec", *source, "--name", "tv", "--report", "report.json"]
        command += ["--on-incident", "echo paging; cat >> pages.jsonl", "--", *JOB, "--gate"]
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
            assert wrapper.finish() == (1 if dies else 0)
            said = wrapper.stderr

        report = json.loads((tmp_path / "report.json").read_text())
        errors = [each for each in report if each["severity"] == "error"]
        assert [(e["origin_ranks"], e["step"]) for e in errors] == [([origin], STEP)] * found
        if found:
            assert len((tmp_path / "pages.jsonl").read_text().splitlines()) == 1
            assert SUMMARY in said or "closed_pipe" in mishaps
        if dies or remote:
            assert report
            assert all(each["unknown"] for each in report)
        if "closed_pipe" not in mishaps:
            assert ("no errors" in said) == (report == [])
            assert ("unknown: " in said) == any("unknown" in each for each in report)

        # Everything is put right, and the user does as the messages say.
        if "unwritable" in mishaps:
            check("mount", "-o", "remount,rw", folder)
        (folder / "filler").unlink(missing_ok=True)
        if remote:
            if server:
                server.process.kill()
                server.process.wait()
            else:
                unheard.close()
            stack.enter_context(auditor(tmp_path, "--listen", address))
        on_disk = bool(spooled_files(folder))
        if "closed_pipe" in mishaps:
            said = f"`{shlex.join(['gradaudit', 'deliver', *source])}`"
        for suggestion in suggested_commands(said):
            paste(suggestion, tmp_path)
        assert spooled_files(folder) == []

        def stored(what: str) -> list[dict]:
            result = in_process(tmp_path, what, *source, "--name", "tv", "--json")
            return json.loads(result.stdout or "[]")

        incidents = [each["id"] for each in stored("incidents")]
        if on_disk or not ("not kept" in said or "closed_pipe" in mishaps):
            assert incidents == [each["id"] for each in errors]
        for run in stored("runs"):
            assert not (run["complete"] and (dies or run["errors"] != found)), run
