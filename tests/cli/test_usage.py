"""Mistakes get one line, and help gets examples."""

import socket

import pytest

from cli.harness import gradaudit, in_process
from gradaudit_cli.main import gradaudit as group
from gradaudit_cli.wrapper.torchrun import find_script


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("run --deep-evry 5 train.py", 2, "did you mean --deep-every?"),
        ("run --nproc-per-nod3 2 train.py", 2, "did you mean --nproc-per-node?"),
        ("run --nproc-per-node 2 --name tv train.py", 2, "--name must come before"),
        ("run --nproc-per-node 2", 2, "no script"),
        ("run --on-nonfinite ignore train.py", 2, "report, skip, stop"),
        ("exec --deep-every often -- true", 2, "deep-every must be a whole number"),
        ("exec --auditor nowhere -- true", 2, "HOST:PORT"),
        ("exec --auditor , -- true", 2, "HOST:PORT"),
        ("exec --ignore gradient_spike:head -- true", 2, "no pattern for gradient_spike"),
        ("exec --webhook hooks.invalid/secret -- true", 2, "give a URL such as"),
        ("exec --webhook file:///secret -- true", 2, "give a URL such as"),
        ("exec --tensorboard damaged.db -- true", 2, "is a file"),
        ("exec --tensorboard damaged.db/logs -- true", 1, "--tensorboard cannot use"),
        ("serve --ui-url https://pages.invalid/?a=1", 2, "with no user, ? or #"),
        ("acknowledge 7f3a9c21", 1, "there is no store"),
        ("exec --reprot r.json -- true", 2, "--report"),
        ("exec -- no-such-launcher", 127, "cannot start no-such-launcher"),
        ("exec", 2, "give a launcher"),
        ("incidnets", 2, "incidnets"),
        ("incidents", 1, "there is no store in .gradaudit"),
        ("incidents --since yesterday", 2, "--since takes"),
        ("incidents --kind nan", 2, "nonfinite"),
        ("incidents --db a.db --auditor 127.0.0.1:1", 2, "not both"),
        ("incidents --db absent.db", 1, "absent.db"),
        ("incidents --db damaged.db", 1, "damaged.db"),
        ("incidents --auditor {closed}", 1, "cannot reach the auditor at 127.0.0.1"),
        ("serve --listen {busy} --metrics off", 1, "in use"),
        ("serve --listen 127.0.0.1:0 --metrics {busy}", 1, "in use"),
        ("serve --listen 127.0.0.1:0 --metrics off --db damaged.db", 1, "damaged.db"),
        ("serve --limit runs=many", 2, "--limit runs must be"),
        ("serve --limit cats=1", 2, "--limit takes"),
        ("serve --token secret", 2, "--token"),
        ("deliver --dir absent", 1, "no folder absent"),
        ("replay 7f3a9c21", 4, "there is no store"),
        ("replay absent/capsule.pt", 4, "no capsule at"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, arguments, status, words):
    (tmp_path / "damaged.db").write_bytes(b"not a database" * 100)
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports = {"busy": busy.getsockname()[1], "closed": closed.getsockname()[1]}
        addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        words_typed = arguments.format(**addresses).split()
        # These take over the process's signals.
        call = gradaudit if "--listen" in arguments or status == 127 else in_process
        result = call(tmp_path, *words_typed)
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert words in line


@pytest.mark.parametrize("command", ["serve", "exec --auditor 127.0.0.1:1 -- true"])
def test_a_token_file_that_is_absent_gets_one_line(tmp_path, command):
    tokens = {"GRADAUDIT_TOKEN_FILE": "absent", "GRADAUDIT_READ_TOKEN": "good"}
    result = in_process(tmp_path, *command.split(), **tokens)
    (line,) = result.stderr.splitlines()
    assert "cannot read the token in absent" in line


def test_an_empty_token_file_does_not_open_the_auditor_to_all(tmp_path):
    (tmp_path / "token").write_text("\n")
    result = in_process(tmp_path, "serve", GRADAUDIT_TOKEN_FILE="token")
    assert (result.returncode, result.stderr) == (2, "gradaudit: the token file token is empty\n")


@pytest.mark.parametrize(
    ("arguments", "script"),
    [
        ("--standalone train.py --name x --misspelt", "train.py"),
        ("--nnodes 2 --nproc_per_node=8 -r3 --rdzv-id a.py b.py", "b.py"),
        ("--nproc 2 -m package.train --dir x", "package.train"),
        ("--no-python ./train.sh", "./train.sh"),
    ],
)
def test_the_script_is_found_among_torchruns_arguments(arguments, script):
    assert find_script(arguments.split(), ["--name", "--dir"]) == script


@pytest.mark.parametrize("name", sorted(group.commands))
def test_help_has_an_example(name):
    assert f"  gradaudit {name}" in group.commands[name].epilog
