"""The wrapper must not be noticed: streams, status, signals and processes are the job's own."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from cli.harness import (
    GRADAUDIT,
    background,
    environment,
    gradaudit,
    has_ended,
    python,
    wait_until,
)

# Prints each signal it gets. SIGUSR2 comes last, and makes it exit.
SIGNAL_COUNTER = """
    import signal
    watched = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    print("ready", flush=True)
    while (number := signal.sigwait(watched)) != signal.SIGUSR2:
        print("got", signal.Signals(number).name, flush=True)
    raise SystemExit(7)
"""
SLEEPER = "import time; print('ready', flush=True); time.sleep(600)"


def test_streams_and_status_are_the_jobs(tmp_path):
    job = python("import sys; print(sys.stdin.read().upper(), end=''); sys.exit(3)")
    result = gradaudit(tmp_path, "exec", "--", *job, stdin="no newline")
    assert (result.returncode, result.stdout) == (3, "NO NEWLINE")


def test_inherited_descriptors_reach_the_job(tmp_path):
    script = f"{GRADAUDIT} exec -- cat <(echo substituted)"
    result = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert result.stdout == "substituted\n"


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(tmp_path, send):
    with background(tmp_path, [GRADAUDIT, "exec", "--", *python(SIGNAL_COUNTER)]) as wrapper:
        wrapper.wait_for("ready")
        names = ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"]
        for name in names:
            send(wrapper.process.pid, signal.Signals[name])
            wrapper.wait_for(f"got {name}")
        # The wrapper passes signals on in order, so any duplicate comes before this one.
        os.kill(wrapper.process.pid, signal.SIGUSR2)
        assert wrapper.finish() == 7
        assert wrapper.stdout.split("\n")[1:-1] == [f"got {name}" for name in names]


def test_a_terminal_gives_the_job_its_input_and_one_interrupt(tmp_path):
    job = python(f"print('read', input())\nif True:{SIGNAL_COUNTER}")
    pid, terminal = pty.fork()
    if pid == 0:
        os.chdir(tmp_path)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execve(GRADAUDIT, [GRADAUDIT, "exec", "--", *job], environment())
    seen = b""

    def read_until(text: bytes) -> None:
        nonlocal seen
        while text not in seen:
            seen += os.read(terminal, 4096)

    os.write(terminal, b"typed\n")
    read_until(b"ready")
    os.write(terminal, b"\x03")
    read_until(b"got SIGINT")
    os.kill(pid, signal.SIGUSR2)
    read_until(b"no rank attached")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    os.close(terminal)
    assert b"read typed" in seen
    assert seen.count(b"got SIGINT") == 1


def test_a_job_that_dies_of_a_signal_takes_the_wrapper_the_same_way(tmp_path):
    command = [GRADAUDIT, "exec", "--report", "report.json", "--", *python(SLEEPER)]
    with background(tmp_path, command) as wrapper:
        wrapper.wait_for("ready")
        wait_until(lambda: len(wrapper.descendants()) == 3, "the signal probe, job and auditor")
        started = wrapper.descendants()
        wrapper.process.send_signal(signal.SIGUSR1)
        assert wrapper.finish() == -signal.SIGUSR1
    assert '"reason": "nothing_audited"' in (tmp_path / "report.json").read_text()
    assert all(map(has_ended, started))


def test_an_ignored_signal_stays_ignored(tmp_path):
    job = python("import signal; print(signal.getsignal(signal.SIGHUP).name)")
    with background(tmp_path, ["nohup", GRADAUDIT, "exec", "--", *job]) as wrapper:
        wrapper.finish()
        assert wrapper.stdout == "SIG_IGN\n"


def test_nothing_outlives_a_killed_wrapper_not_even_a_frozen_auditor(tmp_path):
    job = python(f"import os; print(os.environ['GRADAUDIT_LAUNCH']); {SLEEPER}")
    with background(tmp_path, [GRADAUDIT, "exec", "--", *job]) as wrapper:
        wrapper.wait_for("ready")
        launch_folder = Path(wrapper.stdout.split("\n")[0])
        wait_until((launch_folder / "auditor").exists, "the auditor")
        started = wrapper.descendants()
        (server,) = (process for process in started if "serve" in process.cmdline())
        server.suspend()
        wait_until(lambda: server.status() == psutil.STATUS_STOPPED, "the auditor to freeze")
        wrapper.process.kill()
        wait_until(lambda: all(map(has_ended, started)), "every process to end")
    assert not launch_folder.exists()


def test_disabled_it_becomes_the_plain_job(tmp_path):
    job = python("import os; print(os.getpid(), 'GRADAUDIT_LAUNCH' in os.environ)")
    with background(tmp_path, [GRADAUDIT, "exec", "--", *job], GRADAUDIT_DISABLE="1") as wrapper:
        assert wrapper.finish() == 0
        assert (wrapper.stdout, wrapper.stderr) == (f"{wrapper.process.pid} False\n", "")
    assert not (tmp_path / ".gradaudit").exists()


def test_options_reach_the_job_and_the_embedded_auditors_token_does_not(tmp_path):
    flags = ["--ignore", "gradient_spike", "--ignore", "missing_gradient:head", "--deep-every", "5"]
    result = gradaudit(
        tmp_path,
        *["exec", *flags, "--", "env"],
        GRADAUDIT_DEEP_EVERY="9",
        GRADAUDIT_STALL_SECONDS="20",
    )
    env = dict(line.partition("=")[::2] for line in result.stdout.splitlines())
    assert env["GRADAUDIT_IGNORE"] == "gradient_spike,missing_gradient:head"
    assert (env["GRADAUDIT_DEEP_EVERY"], env["GRADAUDIT_STALL_SECONDS"]) == ("5", "20.0")
    assert not any("TOKEN" in name for name in env if name.startswith("GRADAUDIT_"))
