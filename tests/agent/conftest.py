import os
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradaudit
from agent.findings import read_findings
from agent.slow_device import SlowDevice
from cli.harness import GRADAUDIT, PATIENCE_SECONDS, environment
from gradaudit import notices
from gradaudit.guard import ERRORS
from gradaudit.hooks import live
from gradaudit.model.user_steps import USER_STEPS
from gradaudit.startup import patches
from gradaudit.startup.attachment import ATTACHMENT


@pytest.fixture(scope="session")
def group_of_one():
    if dist.is_initialized():  # A slow test has imported this fixture too.
        yield
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Solo:
    """A real DDP model in a world of one rank, whose findings are read from the spool."""

    def __init__(self, folder):
        self.folder = folder
        self._handles = []

    def wrap(self, net, ddp=None, **options):
        return self.attach(DistributedDataParallel(net, **(ddp or {})), **options)

    def unaudited(self, net):
        return DistributedDataParallel(net)

    def attach(self, model, **options):
        options.setdefault("deep_every", 0)
        self._handles.append(gradaudit.attach(model, dir=self.folder, **options))
        return model

    def close(self):
        while self._handles:
            self._handles.pop().close()

    def findings(self):
        self.close()
        return self.findings_so_far()

    def findings_so_far(self):
        if ATTACHMENT.agent is not None:
            ATTACHMENT.agent._context.reporter.wait_until_spooled()
        return [finding for _, finding in read_findings(self.folder)]

    def only_finding(self):
        findings = [each for each in self.findings() if each.severity != "info"]
        assert len(findings) == 1, findings
        return findings[0]


class Alone(Solo):
    """A process with no wrapper, audited unasked as under `gradaudit exec`."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder)
        self._setenv = monkeypatch.setenv
        # Those that earlier tests have left alive would be audited too.
        monkeypatch.setattr(live, "_optimizers", weakref.WeakValueDictionary())
        self.set_options(dir=folder, deep_every=0)
        self.start()

    def start(self):
        self._setenv("GRADAUDIT_DISABLE", "0")
        patches.install(automatic=True)

    def unaudited(self, net):
        self._setenv("GRADAUDIT_DISABLE", "1")
        ATTACHMENT.reset()
        return net

    def set_options(self, **options):
        for name, value in options.items():
            self._setenv(f"GRADAUDIT_{name.upper()}", str(value))

    def wrap(self, net, ddp=None, **options):
        self.set_options(**options)
        self.start()
        return net

    def close(self):
        super().close()
        patches.uninstall()


@pytest.fixture
def solo(group_of_one, tmp_path):
    yield from audited(Solo(tmp_path))


@pytest.fixture
def alone(tmp_path, monkeypatch):
    yield from audited(Alone(tmp_path, monkeypatch))


@pytest.fixture(params=["solo", "alone"], ids=["ddp", "one process"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def device(monkeypatch):
    return SlowDevice(monkeypatch)


@pytest.fixture(autouse=True)
def _on_a_slow_device(request):
    """`make test-slow` runs the tests of faults once more, with late verdicts."""
    if os.environ.get("SLOW_DEVICE"):
        request.getfixturevalue("device")


@pytest.fixture
def verdict_at_once():
    """For a test that depends on when a step is judged."""
    if os.environ.get("SLOW_DEVICE"):
        pytest.skip("the verdict comes late")


def audited(running):
    torch.manual_seed(0)
    USER_STEPS.__init__()
    ERRORS.count = 0
    yield running
    running.close()
    ATTACHMENT.close()
    patches.uninstall()
    notices._said.clear()
    assert torch._C._len_torch_function_stack() == 0
    assert ERRORS.count == 0, "the agent absorbed an error of its own: see the log"


@pytest.fixture
def torchrun(tmp_path):
    """Run a script of `tests/agent/jobs` on real ranks, under the wrapper unless `plain`."""

    def run(script, *arguments, ranks=2, options=(), plain=False, status=0, patience=2, **env):
        launcher = [GRADAUDIT, "run", "--report", "report.json", *map(str, options)]
        command = [sys.executable, "-m", "torch.distributed.run"] if plain else launcher
        command += ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
        command += [os.path.join(os.path.dirname(__file__), "jobs", script), *map(str, arguments)]
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=environment(**env),
            capture_output=True,
            text=True,
            timeout=patience * PATIENCE_SECONDS,
        )
        assert result.returncode == status, result.stdout + result.stderr
        assert "internal error" not in result.stderr, result.stderr
        return result

    return run
