"""Values are taken as people type them, and a misspelt variable gets a warning."""

import re
import socket
import time

import pytest

from cli.harness import ROOT, auditor, in_process, query
from cli.stand_in import batch, identity
from gradaudit.options import OptionError, Options, misspelt_variables
from gradaudit.report.spool import Spool
from gradaudit_auditor.offline import import_batches
from gradaudit_cli.commands.values import parse_days, parse_since
from gradaudit_cli.main import gradaudit as group
from gradaudit_protos.connect import read_secret


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("on_nonfinite", " Skip", "skip"),
        ("stall_seconds", "5m", 300),
        ("stall_seconds", "1H 30Min", 5400),
        ("stall_seconds", "1e3", 1000),
        ("diagnose_seconds", "1.5 minutes", 90),
        ("diagnose_seconds", "500ms", 0.5),
        ("deep_every", "10,000", 10_000),
        ("deep_every", "1e4", 10_000),
        ("capsule_mb", "1.5 GB", 1536),
        ("capsule_mb", "512MiB", 512),
        (
            "ignore",
            "Gradient-Spike, missing gradient: Head",
            "gradient_spike,missing_gradient:Head",
        ),
    ],
)
def test_an_option_is_read_as_it_was_meant(name, text, value):
    options = Options.from_env({f"GRADAUDIT_{name.upper()}": text})
    assert getattr(options, name) == value
    assert options == Options.from_env({}, **{name: text}) == Options.from_env(options.to_env())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("stall_seconds", "5 months"),
        ("stall_seconds", "1,5"),
        ("stall_seconds", "5:00"),
        ("deep_every", "1.000"),
        ("deep_every", "2.5"),
        ("deep_every", "inf"),
        ("capsule_mb", "inf"),
        ("on_nonfinite", "Drop"),
    ],
)
def test_what_could_mean_several_things_or_none_is_refused_by_name(name, text):
    with pytest.raises(OptionError, match=f"{name.replace('_', '-')} must be .*{text}"):
        Options.from_env({}, **{name: text})


def test_ages_times_and_days():
    for text in ("2H", "120min", "2 hours", "2 Hours ago", "1h60m"):
        assert time.time() - parse_since(text) == pytest.approx(7200, abs=60)
    assert parse_since("2023-11-15t12:00z") == parse_since("2023-11-15 12:00 UTC") == 1_700_049_600
    assert [parse_days("--days", text) for text in ("3", "2 weeks", "12h")] == [3, 14, 0.5]


def test_a_store_is_found_by_any_of_its_paths(tmp_path):
    store = tmp_path / "job/.gradaudit/store"
    name = f"{socket.gethostname()}.1.db"
    import_batches(store / name, [batch(identity(), kind="missing_gradient")])
    home = {"HOME": str(tmp_path)}
    for place in ("~/job", "~/job/.gradaudit", "job/.gradaudit/store/"):
        for flag in ("--db", "--dir"):
            assert query(tmp_path, "show", "LATEST", f"{flag}={place}", **home)["step"] == 3
    file = f"~/job/.gradaudit/store/{name}"
    assert query(tmp_path, "incidents", "--kind", "Missing-Gradient", GRADAUDIT_DB=file, **home)
    flags = ("--db", "~/job/.gradaudit", "--metrics", "OFF", "--retention-days", "2w")
    with auditor(tmp_path, *flags, "--limit", "Max_Rate=9", **home) as (address, _):
        assert len(query(tmp_path, "runs", "--auditor", address)) == 1
    assert not (tmp_path / "~").exists()


def test_a_spool_is_delivered_into_the_store_of_another_folder(tmp_path):
    Spool(tmp_path / ".gradaudit", "process").put(batch(identity()))
    (tmp_path / "other").mkdir()
    assert in_process(tmp_path, "deliver", "--db", "other").returncode == 0
    assert len(query(tmp_path, "incidents", "--dir", "other")) == 1


def test_a_tilde_in_a_variable_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "token").write_text("secret")
    assert Options.from_env({"GRADAUDIT_DIR": "~/x"}).dir == tmp_path / "x"
    assert read_secret("GRADAUDIT_TOKEN", {"GRADAUDIT_TOKEN_FILE": "~/token"}) == "secret"
    parsed = group.commands["exec"].make_context("exec", ["--report=~/report.json"])
    assert parsed.params["report"] == tmp_path / "report.json"


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("GRADAUDIT_ON_NON_FINITE", "ON_NONFINITE"),
        ("GRADAUDIT_DIRECTORY", "DIR"),
        ("GRADAUDIT_DISABLED", "DISABLE"),
        ("GRADAUDIT_STALL", "STALL_SECONDS"),
        ("gradaudit_dir", "DIR"),
        ("GRAD_AUDIT_NAME", "NAME"),
        ("GRADAUDT_TOKEN", "TOKEN"),
    ],
)
def test_a_misspelt_variable_gets_the_nearest_name(tmp_path, name, nearest):
    warning = f"{name} is not a variable that gradaudit reads; did you mean GRADAUDIT_{nearest}?"
    assert misspelt_variables({name: "secret"}) == [warning]
    assert in_process(tmp_path, "runs", **{name: "secret"}).stderr.startswith(
        f"gradaudit: {warning}"
    )


def test_no_warning_is_given_for_our_own_variables_or_those_of_others():
    roots = ("agent", "auditor", "cli", "protos")
    texts = [path.read_text() for root in roots for path in (ROOT / root).rglob("*.py")]
    texts.append((ROOT / "docs/reference.md").read_text())
    ours = dict.fromkeys(re.findall(r"GRADAUDIT_[A-Z_]*[A-Z]", "".join(texts)), "1")
    others = {
        "GRADAUDIT_SERVICE_HOST": "10.0.0.1",
        "GRADAUDIT_AUDITOR_SERVICE_PORT_GRPC": "7070",
        "GRADAUDIT_PORT": "tcp://10.0.0.1:7070",
        "GRADAUDIT_PORT_7070_TCP_ADDR": "10.0.0.1",
        "GRADIENT_DIR": "x",
        "GRAD_ACCUM": "4",
        "DIR": "x",
    }
    assert len(ours) > 25
    assert misspelt_variables(ours | others) == []
