"""What gradaudit costs a job, beside its peers. `docs/performance.md` gives the method."""

import argparse
import contextlib
import importlib.util
import statistics
import sys
from pathlib import Path

import workloads
from job import Job, JobFailed
from launch import launch_time
from turns import interval, median_of, ratios, take_turns

# These differ from plain by more than the noise, so they get fewer turns.
FAR = ("gradaudit_deep", "isfinite_hooks", "detect_anomaly", "msprobe")
DEEP_EVERY = 1000
PACKAGES = ("agent", "auditor", "cli", "protos")
OTHER_PARTS = ("parameters", "memory", "launch")


def show(name, values, then="", digits=3):
    median, low, high = (f"{each:.{digits}f}" for each in interval(values))
    print(f"  {name:16} {median} [{low}, {high}]  {then}", flush=True)


def step_time(workload, options):
    """At most four jobs live at once: all of them together can exhaust a machine's memory."""
    print(f"\n{workload}")
    peers = workloads.Workload.named(workload).stack in ("alone", "ddp")
    close = {"gradaudit": ""} if options.quick else {"control": "", "gradaudit": ""}
    if options.against:
        close["other_release"] = ":".join(str(options.against.absolute() / p) for p in PACKAGES)
    # What the deep audits add to an average step, at their default rate.
    deep = 0.0
    with contextlib.closing(Job(workload, "plain")) as plain:
        for variant in options.beside if peers else ():
            path = str(options.msprobe.absolute()) if variant == "msprobe" else ""
            turns = take_turns(plain, workload, {variant: path}, options.seconds / 5)
            show(variant, ratios(turns, variant), peak(turns, variant))
            if variant == "gradaudit_deep":
                deep = (statistics.median(ratios(turns, variant)) - 1) / DEEP_EVERY
        turns = take_turns(plain, workload, close, options.seconds)
    for variant in close:
        added = deep if variant == "gradaudit" else 0.0
        show(variant, [each + added for each in ratios(turns, variant)], peak(turns, variant))
    if options.against:
        show("this / other", ratios(turns, "gradaudit", to="other_release"))
    if own := median_of(turns["gradaudit"], "own"):
        shares = [turn["seconds"] / (turn["seconds"] - turn["own"]) for turn in turns["gradaudit"]]
        show("its own time", [each + deep for each in shares], f"{1e6 * own:,.0f} µs", digits=4)
    step = 1000 * median_of(turns["plain"], "seconds")
    print(f"  {'plain':16} {step:.1f} ms a step in {len(turns['plain'])} rounds", flush=True)


def peak(turns, variant):
    used, plain = turns[variant][-1]["peak_mb"], turns["plain"][-1]["peak_mb"]
    return f"peak {used:.0f} MB, {used / plain:.2f} of plain"


def cost_of_parameters(options):
    """Two models with as many tensors, so that all else that the agent does cancels out."""
    print("\nThe agent's time for each further parameter, in reads of its gradient")
    for stack in ("alone", "ddp"):
        own, read = [], []
        for model in ("transformer-2m", "transformer-20m"):
            workload = f"{model}/fp32/1/{stack}"
            with contextlib.closing(Job(workload, "plain")) as plain:
                turns = take_turns(plain, workload, {"gradaudit": ""}, options.seconds / 2)
            own.append(statistics.mean(turn["own"] for turn in turns["gradaudit"]))
            read.append(median_of(turns["plain"], "read"))
        more, one = own[1] - own[0], read[1] - read[0]
        print(f"  {stack:16} {more / one:.2f}  ({1000 * more:.1f} ms against {1000 * one:.1f} ms)")


def memory_growth():
    print("\nResident memory of a rank after 2,000 steps and after 20,000")
    for habit in ("healthy", "nan", "nan-skipped", "no-backward"):
        with contextlib.closing(Job("tiny/fp32/32", "gradaudit", habit)) as job:
            early, late = job.turn(2000)["rss_mb"], job.turn(18_000)["rss_mb"]
        print(f"  {habit:16} {early:.1f} MB, {late:.1f} MB", flush=True)


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = (*workloads.ON_CPU, *OTHER_PARTS)
    parser.add_argument("--only", nargs="+", choices=parts, metavar="PART")
    parser.add_argument("--quick", action="store_true", help="a few parts, in five minutes")
    parser.add_argument("--seconds", type=float, help="for each workload")
    parser.add_argument("--beside", nargs="*", choices=FAR)
    parser.add_argument("--msprobe", type=Path, help="a folder with mindstudio-probe in it")
    parser.add_argument("--against", type=Path, help="a checkout of another release")
    options = parser.parse_args()
    if options.quick:
        parts = (*workloads.QUICK, "parameters", "launch")
    options.only = options.only or parts
    options.seconds = options.seconds or (15 if options.quick else 60)
    if options.beside is None:
        usual = [each for each in FAR if each != "msprobe" or options.msprobe]
        options.beside = () if options.quick else usual
    if "msprobe" in options.beside and not options.msprobe:
        parser.error("--beside msprobe needs --msprobe FOLDER")
    return options


def main():
    options, failed = read_options(), 0
    print("Step time as a ratio to a plain job: the median of paired turns, with its 95% interval")
    for part in options.only:
        try:
            if part == "parameters":
                cost_of_parameters(options)
            elif part == "memory":
                memory_growth()
            elif part == "launch":
                launch_time(rounds=2 if options.quick else 9)
            elif part.endswith("/deepspeed") and not importlib.util.find_spec("deepspeed"):
                print(f"\n{part} is left out: DeepSpeed is not installed")
            else:
                step_time(part, options)
        except JobFailed as failure:
            failed += 1
            print(f"  A job failed, so this part is left out:\n{failure}", file=sys.stderr)
    print(f"\n{failed} of {len(options.only)} parts failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
