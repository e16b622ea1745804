"""What gradaudit costs a job, beside its peers. `docs/performance.md` gives the method."""

import argparse
import contextlib
import random
import statistics
import time
from pathlib import Path

from job import Job
from launch import launch_time

# Model, precision and batch, on two ranks or alone. Most CPUs emulate bf16, and slowly.
WORKLOADS = (
    "transformer/fp32/16",
    "transformer/bf16/1",
    "convnet/fp32/64",
    "convnet/bf16/8",
    "narrow/fp32/32",
    "narrow-short/fp32/32",
    "narrow-short/fp32/32/alone",
    "simulator/fp32/32/alone",
    "transformer-2m/fp32/4/alone",
    "transformer-2m/fp32/4",
    "transformer-20m/fp32/4",
)
CLOSE = ("control", "gradaudit")
# These differ from plain by more than the noise, so they get fewer turns.
FAR = ("gradaudit_deep", "isfinite_hooks", "detect_anomaly", "msprobe")
DEEP_EVERY = 1000
PACKAGES = ("agent", "auditor", "cli", "protos")
# As long as the agent's and the wrapper's timers, so that a turn pays for each of them once.
TURN_SECONDS = 1.0


def interval(ratios, rng):
    """The median, and its 95% bootstrap interval."""
    medians = sorted(statistics.median(rng.choices(ratios, k=len(ratios))) for _ in range(2000))
    return statistics.median(ratios), medians[50], medians[-51]


def take_turns(plain, jobs, seconds, rng):
    """Return the turns of the plain job and of each other job, one for each round."""
    jobs = {"plain": plain, **jobs}
    for job in jobs.values():
        job.turn(3)
    steps = max(1, round(TURN_SECONDS / plain.turn(1)["seconds"]))
    turns = {variant: [] for variant in jobs}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or len(turns["plain"]) < 5:
        for variant in rng.sample(list(jobs), len(jobs)):
            turns[variant].append(jobs[variant].turn(steps))
    return turns


def step_time(workload, options):
    """At most four jobs live at once: all of them together can exhaust a machine's memory."""
    rng = random.Random(0)
    far = [each for each in options.beside if each != "msprobe" or options.msprobe]
    close = (*CLOSE, "other_release") if options.against else CLOSE
    groups = [([each], options.seconds / 10) for each in far] + [(close, options.seconds)]
    paths = {"msprobe": [options.msprobe]}
    if options.against:
        paths["other_release"] = [options.against / each for each in PACKAGES]
    deep = 1
    print(f"\n{workload}")
    with contextlib.closing(Job(workload, "plain")) as plain:
        for variants, seconds in groups:
            with contextlib.ExitStack() as stack:
                jobs = {}
                for variant in variants:
                    path = ":".join(str(each.absolute()) for each in paths.get(variant, ()))
                    job = Job(workload, variant, python_path=path)
                    jobs[variant] = stack.enter_context(contextlib.closing(job))
                turns = take_turns(plain, jobs, seconds, rng)
            for variant in variants:
                pairs = zip(turns[variant], turns["plain"], strict=True)
                ratios = [turn["seconds"] / base["seconds"] for turn, base in pairs]
                if variant == "gradaudit_deep":
                    deep = statistics.median(ratios)
                if variant == "gradaudit":
                    ratios = [each + (deep - 1) / DEEP_EVERY for each in ratios]
                median, low, high = interval(ratios, rng)
                peak = f"peak {turns[variant][-1]['peak_mb']:.0f} MB"
                print(f"  {variant:16} {median:.3f} [{low:.3f}, {high:.3f}]  {peak}", flush=True)
                if variant == "control" and not low <= 1 <= high:
                    print("  Two plain jobs differ by more than the interval: run this one again.")
    if options.against:
        pairs = zip(turns["gradaudit"], turns["other_release"], strict=True)
        median, low, high = interval([a["seconds"] / b["seconds"] for a, b in pairs], rng)
        print(f"  {'this / other':16} {median:.3f} [{low:.3f}, {high:.3f}]")
    step = 1000 * statistics.median(turn["seconds"] for turn in turns["plain"])
    peak = f"peak {turns['plain'][-1]['peak_mb']:.0f} MB"
    print(
        f"  {'plain':16} {step:.1f} ms a step in {len(turns['plain'])} rounds, {peak}", flush=True
    )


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
    parser.add_argument("--against", type=Path, help="a checkout of another release, for DDP")
    options = parser.parse_args()
    print("Step time as a ratio to a plain job: the median of paired turns, with its 95% interval")
    if options.msprobe is None:
        print("msprobe is not measured: pass --msprobe")
    for part in options.only:
        if part in WORKLOADS:
            step_time(part, options)
        else:
            {"memory": memory_growth, "launch": launch_time}[part]()


if __name__ == "__main__":
    main()
