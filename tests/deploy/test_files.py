"""Each shipped file passes its own tool's validator, and agrees with the code."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from cli.harness import auditor
from deploy.rig import DEPLOY, adapted, check, hosts, make_secrets, program
from gradaudit.run_dir.launch import STOPPED_STATUS
from gradaudit_auditor.metrics import METRICS
from gradaudit_cli.main import gradaudit
from ui.browser import fetch_securely, pages

KUBERNETES = DEPLOY / "kubernetes"
RULES = DEPLOY / "prometheus/rules.yml"
DASHBOARD = DEPLOY / "grafana/dashboards/gradaudit.json"


def alerts():
    groups = yaml.safe_load(RULES.read_text())["groups"]
    return [rule for group in groups for rule in group["rules"] if "alert" in rule]


def validator(name: str) -> str:
    """These are not in Debian, so even CI may lack them."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def validate(manifests) -> None:
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.31", strict=True)


def serve_variables() -> set[str]:
    flags = {flag.envvar for flag in gradaudit.commands["serve"].params}
    return flags | {"GRADAUDIT_TOKEN_FILE", "GRADAUDIT_READ_TOKEN_FILE"}


def test_the_rules_pass_their_unit_tests():
    check(program("promtool"), "test", "rules", DEPLOY / "prometheus/rules_test.yml")


def test_every_alert_is_tested_documented_and_gives_a_command():
    tests = (DEPLOY / "prometheus/rules_test.yml").read_text()
    documented = re.findall(
        r"^\| `(Gradaudit\w+)`", (DEPLOY / "../docs/alerts.md").read_text(), re.M
    )
    assert documented == [rule["alert"] for rule in alerts()]
    for rule in alerts():
        assert rule["alert"] in tests
        assert rule["annotations"]["command"].split()[1] in gradaudit.commands


def test_rules_and_dashboard_use_only_metrics_that_exist():
    used = set(re.findall(r"(?<!:)gradaudit_(\w+)", RULES.read_text() + DASHBOARD.read_text()))
    assert used
    assert used <= {name for name, _, _ in METRICS}


def test_the_prometheus_and_alertmanager_configurations_are_valid(tmp_path):
    secrets = make_secrets(tmp_path, "auditor.example.com")
    changes = {"/run/secrets": str(secrets), "rules.yml": str(RULES)}
    config = adapted(DEPLOY / "prometheus/prometheus.yml", tmp_path, changes)
    check(program("promtool"), "check", "config", config)
    check(program("amtool"), "check-config", DEPLOY / "alertmanager/alertmanager.yml")


def test_the_dashboard_is_what_its_generator_writes(tmp_path):
    check(sys.executable, DEPLOY / "grafana/generate.py", tmp_path / "fresh.json")
    assert (tmp_path / "fresh.json").read_text() == DASHBOARD.read_text(), "run `make dashboard`"


def test_the_compose_file_is_valid_and_its_secrets_are_the_ones_made(tmp_path):
    output = check(validator("docker-compose"), "-f", DEPLOY / "compose.yaml", "config")
    compose = yaml.safe_load(output)
    assert set(compose["secrets"]) == {path.name for path in make_secrets(tmp_path, "a").iterdir()}
    assert set(compose["services"]["auditor"]["environment"]) <= serve_variables()


@pytest.mark.slow
def test_the_compose_files_pages_reach_its_auditor(tmp_path):
    secrets = make_secrets(tmp_path, "a")
    file = adapted(DEPLOY / "compose.yaml", tmp_path, {"/run/secrets": str(secrets)})
    services = yaml.safe_load(file.read_text())["services"]
    of_the_image = {"GRADAUDIT_DB": "/data/gradaudit.db", "GRADAUDIT_UI_URL": ""}
    env = {name: services[name]["environment"] | of_the_image for name in ("auditor", "pages")}
    with auditor(tmp_path, **env["auditor"]) as (address, _):
        here = {"auditor:7070": address, "0.0.0.0:7071": "127.0.0.1:0"}
        flags = [here.get(word, word) for word in services["pages"]["command"][1:]]
        with pages(tmp_path, *flags, **env["pages"]) as root:
            assert "No runs." in fetch_securely(root, secrets / "ca.crt")


def test_the_image_sets_only_variables_that_serve_reads():
    variables = set(re.findall(r"GRADAUDIT_\w+", (DEPLOY / "Dockerfile").read_text()))
    assert variables
    assert variables <= serve_variables()


@pytest.mark.parametrize(("variant", "replicas"), [("sqlite", 1), ("postgresql", 3)])
def test_the_auditors_manifests_are_valid(variant, replicas):
    output = check(validator("kustomize"), "build", KUBERNETES / variant)
    manifests = list(yaml.safe_load_all(output))
    validate(manifests)
    (spec,) = (manifest["spec"] for manifest in manifests if manifest["kind"] == "StatefulSet")
    (container,) = spec["template"]["spec"]["containers"]
    volumes = {volume["name"] for volume in spec["template"]["spec"]["volumes"]}
    volumes |= {claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", [])}
    assert spec["replicas"] == replicas
    assert {mount["name"] for mount in container["volumeMounts"]} == volumes
    assert {variable["name"] for variable in container["env"]} <= serve_variables()


def test_the_training_job_is_valid_and_is_not_retried_after_stop():
    service, job = yaml.safe_load_all((KUBERNETES / "training-job.yaml").read_text())
    validate([service, job])
    rule = job["spec"]["podFailurePolicy"]["rules"][0]
    assert (rule["action"], rule["onExitCodes"]["values"]) == ("FailJob", [STOPPED_STATUS])


def test_the_dashboard_counts_early_agent_errors_and_marks_an_incident_once(tmp_path):
    board = json.loads(DASHBOARD.read_text())
    exprs = [target["expr"] for panel in board["panels"] for target in panel.get("targets", [])]
    (errors,) = (expr for expr in exprs if "agent_errors" in expr)
    marks = board["annotations"]["list"][0]["expr"].replace("$run", "tv")
    about = 'run="tv", kind="nonfinite", severity="error"'
    series = {
        'gradaudit_run_info{run="tv", run_id="a", state="running"}': "1x10 stale _x10 1x10",
        f"gradaudit_incidents_total{{{about}}}": "1x10 stale _x10 1x5 2x5",
        'gradaudit_agent_errors_total{run="tv"}': "2x10",
    }
    new = [{"labels": f'{{{about}, run_id="a"}}', "value": 1}]
    expected = [(errors.replace("$__rate_interval", "5m"), "5m", [{"labels": "{}", "value": 2}])]
    expected += [(marks, "22m", []), (marks, "28m", new)]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": expr, "eval_time": at, "exp_samples": samples}
            for expr, at, samples in expected
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    check(program("promtool"), "test", "rules", tmp_path / "test.yml")


@pytest.mark.parametrize(
    ("evicted", "status", "action"),
    [("now", 1, "Ignore"), ("now", 86, "FailJob"), ("earlier", 1, "Count"), ("never", 1, "Count")],
)
def test_the_peer_of_a_preempted_pod_uses_up_no_retry(tmp_path, evicted, status, action):
    _, job = yaml.safe_load_all((KUBERNETES / "training-job.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    hook = shlex.join(container["lifecycle"]["preStop"]["exec"]["command"])
    env = {"GRADAUDIT_DIR": str(tmp_path / "shared"), "JOB_UID": "uid"}
    if evicted == "earlier":
        check("sh", "-c", hook, **env)
    (tmp_path / "gradaudit").write_text(f"#!/bin/sh\n{hook * (evicted == 'now')}\nexit {status}\n")
    (tmp_path / "gradaudit").chmod(0o755)
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    ended = subprocess.run(container["command"] + container["args"], env=env).returncode
    rules = [rule for rule in job["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = (rule["action"] for rule in rules if ended in rule["onExitCodes"]["values"])
    assert next(actions, "Count") == action


def test_the_images_metrics_listen_on_ipv4_and_ipv6(tmp_path):
    addresses = dict(re.findall(r"(GRADAUDIT_\w+)=(\S+:\d+)", (DEPLOY / "Dockerfile").read_text()))
    flags = ("--insecure", "--metrics", addresses["GRADAUDIT_METRICS"])
    connect = "import socket, sys; socket.create_connection((sys.argv[1], 9470)).close()"
    with hosts(1) as (host,), auditor(tmp_path, *flags, prefix=host.prefix):
        for address in ("127.0.0.1", "::1") if socket.has_dualstack_ipv6() else ("127.0.0.1",):
            check(*host.prefix, sys.executable, "-c", connect, address)


def test_the_operators_resources_match_the_service_and_the_rules():
    wrapped = yaml.safe_load(check(KUBERNETES / "monitoring/prometheus-rule.sh"))
    assert wrapped["spec"] == yaml.safe_load(RULES.read_text())
    monitor = yaml.safe_load((KUBERNETES / "monitoring/service-monitor.yaml").read_text())["spec"]
    service = next(yaml.safe_load_all((KUBERNETES / "sqlite/auditor.yaml").read_text()))
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
