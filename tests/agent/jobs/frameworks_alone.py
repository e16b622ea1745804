"""Each framework in one process: plain, audited, and audited with a bad record in step 5."""

import json
import os
from pathlib import Path

import torch

os.environ["ALONE"] = "1"

from agent.findings import read_findings, source_of
from agent.jobs import frameworks
from gradaudit.guard import ERRORS
from gradaudit.startup import patches
from gradaudit.startup.attachment import ATTACHMENT


def compiled(net):
    torch.compiler.reset()
    model = torch.compile(net, backend="aot_eager")
    optimizer = torch.optim.AdamW(model.parameters())
    for x in frameworks.loader():
        optimizer.zero_grad()
        model(x)["loss"].backward()
        optimizer.step()


def run(framework, *, audited, healthy=True):
    folder = Path(f"{framework.__name__}-{audited}-{healthy}").absolute()
    os.environ["GRADAUDIT_DIR"] = str(folder)
    torch.manual_seed(0)
    frameworks.RECORDS = torch.rand(16, 4) + 0.5
    frameworks.RECORDS[11] *= healthy
    if audited:
        patches.install(automatic=True)
    framework(net := frameworks.Net())
    measured = bool(ATTACHMENT.agent and ATTACHMENT.agent.link.opened)
    patches.uninstall()
    findings = [
        [each.step, each.global_step, each.cause.op, source_of(each.cause.site).strip()]
        for _, each in read_findings(folder)
    ]
    weights = [each.tolist() for each in net.parameters()]
    return {"weights": weights, "findings": findings, "measured": measured}


results = {
    framework.__name__: {
        "plain": run(framework, audited=False),
        "healthy": run(framework, audited=True),
        "faulty": run(framework, audited=True, healthy=False),
    }
    for framework in (frameworks.trainer, frameworks.lightning, compiled)
}
assert ERRORS.count == 0
Path("results.json").write_text(json.dumps(results))
