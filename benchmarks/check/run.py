"""The time and the peak memory of `gradaudit check`, beside the same 20 plain steps."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = Path(__file__).with_name("job.py")
CHECK = (Path(sys.executable).with_name("gradaudit"), "check", "--")
VARIANTS = ("eager", "checkpointed", "kernels", "compiled")


def measure(variant, *launcher):
    with tempfile.TemporaryDirectory() as folder:
        began, command = time.perf_counter(), [*launcher, sys.executable, JOB, variant]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        return time.perf_counter() - began, int(Path(folder, "peak").read_text())


if __name__ == "__main__":
    for variant in sys.argv[1:] or VARIANTS:
        (plain, plain_peak), (checked, peak) = measure(variant), measure(variant, *CHECK)
        print(f"{variant:13} {plain:5.1f} s plain, {checked:5.1f} s checked", end="")
        print(f", {peak / plain_peak:.2f} of the plain peak memory", flush=True)
