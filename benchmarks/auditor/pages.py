"""Times `gradaudit diff`, and each page in a real browser, on two stores. See docs/ui.md."""

import argparse
import contextlib
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from archive import fill
from from_tests import ROOT, auditor, chromium, gradaudit, log_in, pages
from large_run import GROWING, LOUD, store_large_run
from selenium import webdriver

INCIDENTS = 100_000
TARGET_SECONDS = 1.0
_REPEATS = 5
# From the start of the navigation until a frame has been drawn after the load.
_SECONDS = "requestAnimationFrame(() => setTimeout(() => arguments[0](performance.now() / 1000)))"

# By name, a page's address and something that it must show.
Visits = dict[str, tuple[str, str]]


def large_visits(id: str) -> Visits:
    return {
        "runs": ("", "#sick article"),
        "runs, filtered": ("?name=run-4&only=errors", "#runs tbody tr"),
        "a run": ("run?run=bench", f'.row.out[title^="{GROWING}:"]'),
        "its ranks": (f"run?run=bench&rank={LOUD}", "#ranks td .apart"),
        "a layer": (f"layer?run=bench&module={GROWING}", ".plot path.line"),
        "incidents": ("incidents", "tbody tr"),
        "an incident": (f"incidents/{id}", ".plot .mark.onset"),
        "two runs": ("compare?run=good&run=bench", ".mark.parting"),
    }


SMALL_VISITS = {
    "runs": ("", "#runs tbody tr"),
    "a run": ("run?run=bench", ".row.out"),
    "a layer": ("layer?run=bench&module=blocks.3", ".plot path.line"),
    "incidents": ("incidents", "tbody tr"),
    "an incident": ("incidents/latest", ".plot .mark.onset"),
    "two runs": ("compare?run=good&run=bench", "#verdict.seen"),
}


def time_diff(folder: Path, *source: object) -> None:
    seconds = []
    for _ in range(_REPEATS):
        started = time.monotonic()
        said = gradaudit(folder, "diff", "good", "bench", *source)
        seconds.append(time.monotonic() - started)
        said.check_returncode()
    verdict = said.stdout.splitlines()[0]
    print(f"  {'gradaudit diff':<16}median {statistics.median(seconds):.2f} s: {verdict}")


def time_pages(browser: webdriver.Chrome, printed: str, visits: Visits) -> float:
    """Print each page's figures, and return the slowest load."""
    slowest, root = 0.0, log_in(browser, printed)
    for name, (address, wanted) in visits.items():
        seconds, cpu = [], []
        for _ in range(_REPEATS):
            browser.get("about:blank")
            before = _cpu_seconds()
            browser.get(root + address)
            seconds.append(browser.execute_async_script(_SECONDS))
            cpu.append(sum(spent - before.get(pid, 0) for pid, spent in _cpu_seconds().items()))
            browser.find_element("css selector", wanted)
        print(
            f"  {name:<16}median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s,"
            f" CPU {statistics.median(cpu):.2f} s",
            flush=True,
        )
        slowest = max(slowest, *seconds)
    return slowest


def _cpu_seconds() -> dict[int, float]:
    """Of the browser and the servers. Unlike the clock, it hardly depends on what else runs."""
    spent = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            spent[process.pid] = sum(process.cpu_times()[:2])
    return spent


def _keep_running(path: Path) -> None:
    """As if another auditor just had the run's report. Ours would withdraw the made-up warnings."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE attempts SET auditor = 'another'")
        database.execute("UPDATE attempts SET heard = ? WHERE run_id = 'bench'", [time.time()])
        database.execute("UPDATE runs SET updated = ? WHERE id = 'bench'", [time.time()])


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        fill(path := folder / "auditor.db", INCIDENTS // 2)
        visits = large_visits(store_large_run(path, INCIDENTS // 2))
        browser = stack.enter_context(chromium())
        example = ("--", sys.executable, ROOT / "examples/growing_layer.py")
        for run in ("good", "bench"):
            gradaudit(folder, "exec", "--name", run, *example).check_returncode()
        with pages(folder) as printed:
            print("a small store:")
            slowest = time_pages(browser, printed, SMALL_VISITS)
            time_diff(folder)
        _keep_running(path)
        with pages(folder, "--db", path) as printed:
            print("a large store:")
            slowest = max(slowest, time_pages(browser, printed, visits))
            time_diff(folder, "--db", path)
        _keep_running(path)
        with auditor(folder) as (address, _), pages(folder, "--auditor", address) as printed:
            print("the same through an auditor:")
            slowest = max(slowest, time_pages(browser, printed, visits))
            time_diff(folder, "--auditor", address)
    print(f"the slowest load took {slowest:.2f} s")
    return slowest > TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(main())
