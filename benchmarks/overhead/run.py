"""What gradaudit costs a job, beside its peers. `docs/performance.md` gives the method."""

import argparse
import contextlib
import random
import statistics
import time
from pathlib import Path

from job import Job
from launch import launch_time

# Model, precision and batch. Most CPUs emulate bf16, slowly, so those batches are small.
WORKLOADS = (
    "transformer/fp32/16",
    "transformer/bf16/1",
    "convnet/fp32/64",
    "convnet/bf16/8",
    "narrow/fp32/32",
    "narrow-short/fp32/32",
    "transformer/fp32/4",
    "transformer-large/fp32/4",
)
CLOSE = ("plain", "control", "gradaudit")
# These differ from plain by more than the noise, so they get fewer turns.
FAR = ("gradaudit_deep", "isfinite_hooks", "detect_anomaly", "msprobe")
DEEP_EVERY = 1000
# As long as the agent's and the wrapper's timers, so that a turn pays for each of them once.
TURN_SECONDS = 1.0


def interval(ratios, rng):
    """The median, and its 95% bootstrap interval."""
    medians = sorted(statistics.median(rng.choices(ratios, k=len(ratios))) for _ in range(2000))
    return statistics.median(ratios), medians[50], medians[-51]


def step_time(workload, options):
    rng = random.Random(0)
    variants = [*CLOSE, *(each for each in options.beside if each != "msprobe" or options.msprobe)]
    with contextlib.ExitStack() as stack:
        jobs = {}
        for variant in variants:
            path = str(options.msprobe.absolute()) if variant == "msprobe" else ""
            jobs[variant] = Job(workload, variant, python_path=path)
            stack.callback(jobs[variant].close)
        for job in jobs.values():
            job.turn(3)
        steps = max(1, round(TURN_SECONDS / jobs["plain"].turn(1)["seconds"]))
        ratios, peaks, plain = {variant: [] for variant in variants}, {}, []
        deadline = time.monotonic() + options.seconds
        while time.monotonic() < deadline or len(plain) < 5:
            due = variants if len(plain) % 6 == 0 else CLOSE
            turns = {variant: jobs[variant].turn(steps) for variant in rng.sample(due, len(due))}
            plain.append(turns["plain"]["seconds"])
            for variant, turn in turns.items():
                ratios[variant].append(turn["seconds"] / plain[-1])
                peaks[variant] = turn["peak_mb"]
    print(f"\n{workload}: {1000 * statistics.median(plain):.1f} ms a step, {len(plain)} rounds")
    deep = statistics.median(ratios.get("gradaudit_deep") or [1])
    ratios["gradaudit"] = [each + (deep - 1) / DEEP_EVERY for each in ratios["gradaudit"]]
    for variant in variants[1:]:
        median, low, high = interval(ratios[variant], rng)
        memory = f"peak {peaks[variant]:.0f} MB against {peaks['plain']:.0f}"
        print(f"  {variant:16} {median:.3f} [{low:.3f}, {high:.3f}]  {memory}", flush=True)


def memory_growth():
    print("\nResident memory of a rank after 2,000 steps and after 20,000")
    for habit in ("healthy", "nan", "nan-skipped", "no-backward"):
        with contextlib.closing(Job("tiny/fp32/32", "gradaudit", habit)) as job:
            early, late = job.turn(2000)["rss_mb"], job.turn(18_000)["rss_mb"]
        print(f"  {habit:16} {early:.1f} MB, {late:.1f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = (*WORKLOADS, "memory", "launch")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, metavar="PART")
    parser.add_argument("--seconds", type=float, default=150, help="for each workload")
    parser.add_argument("--beside", nargs="*", choices=FAR, default=FAR)
    parser.add_argument(
        "--msprobe", type=Path, help="a folder that mindstudio-probe is installed in"
    )
    options = parser.parse_args()
    print("Step time as a ratio to plain DDP: the median of paired turns, with its 95% interval")
    if options.msprobe is None:
        print("msprobe is not measured: pass --msprobe")
    for part in options.only:
        if part in WORKLOADS:
            step_time(part, options)
        else:
            {"memory": memory_growth, "launch": launch_time}[part]()


if __name__ == "__main__":
    main()
