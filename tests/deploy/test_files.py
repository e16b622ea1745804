"""Each shipped file passes its own tool's validator, and agrees with the code."""

import re
import shutil
import sys

import kubernetes_validate
import pytest
import yaml

from deploy.rig import DEPLOY, adapted, check, make_secrets, program
from gradaudit.launch import STOPPED_STATUS
from gradaudit_auditor.metrics import METRICS
from gradaudit_cli.main import gradaudit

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


def test_the_operators_resources_match_the_service_and_the_rules():
    wrapped = yaml.safe_load(check(KUBERNETES / "monitoring/prometheus-rule.sh"))
    assert wrapped["spec"] == yaml.safe_load(RULES.read_text())
    monitor = yaml.safe_load((KUBERNETES / "monitoring/service-monitor.yaml").read_text())["spec"]
    service = next(yaml.safe_load_all((KUBERNETES / "sqlite/auditor.yaml").read_text()))
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
