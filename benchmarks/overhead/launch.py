"""Times a tiny two-rank job with and without the wrapper, and the queries, in turns."""

import collections
import functools
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from job import ENVIRONMENT, TORCHRUN, JobFailed

BIN = Path(sys.executable).parent
JOB = [*TORCHRUN, "train.py"]
SCRIPT = """
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
torch.distributed.destroy_process_group()
"""


def seconds_in(folder: str, program: str, *arguments: str) -> float:
    started = time.monotonic()
    result = subprocess.run(
        [BIN / program, *arguments], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    if result.returncode:
        raise JobFailed(f"{program} exited with {result.returncode}:\n{result.stderr}")
    return time.monotonic() - started


def measure(folder: str, frozen_address: str, absent_address: str, rounds: int) -> None:
    seconds = functools.partial(seconds_in, folder)
    launches = {
        "added by run": [],
        "added with a frozen auditor": ["--auditor", frozen_address],
        "added with an absent auditor": ["--auditor", absent_address],
    }
    times: dict[str, list[float]] = collections.defaultdict(list)
    for _ in range(rounds):
        try:
            taken = {"torchrun": seconds("torchrun", *JOB)}
            for name, flags in launches.items():
                taken[name] = seconds("gradaudit", "run", *flags, *JOB) - taken["torchrun"]
            taken["gradaudit runs"] = seconds("gradaudit", "runs")
        except JobFailed as failure:
            print(failure, file=sys.stderr)
            continue
        for name, value in taken.items():
            times[name].append(value)
    print(f"  {rounds - len(times.get('torchrun', ()))} of {rounds} rounds failed and are left out")
    for name, values in times.items():
        spread = f"{min(values):.2f} to {max(values):.2f}"
        print(f"  {name:<28} median {statistics.median(values):.2f} s ({spread})")


def launch_time(rounds: int) -> None:
    print("\nSeconds from start to exit")
    command = [BIN / "gradaudit", "serve", "--listen", "127.0.0.1:0", "--metrics", "off"]
    with tempfile.TemporaryDirectory() as folder, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        Path(folder, "train.py").write_text(SCRIPT)
        with subprocess.Popen(
            [*command, "--db", "frozen.db"], cwd=folder, stderr=subprocess.PIPE
        ) as auditor:
            try:
                address = auditor.stderr.readline().split()[-1].decode()
                auditor.send_signal(signal.SIGSTOP)
                measure(folder, address, f"127.0.0.1:{closed.getsockname()[1]}", rounds)
            finally:
                auditor.kill()
