"""Times each page of `gradaudit ui` in a real browser, on a large store. See docs/ui.md."""

import argparse
import contextlib
import sqlite3
import statistics
import sys
import tempfile
from pathlib import Path

from archive import fill
from large_run import GROWING, LOUD, store_large_run
from selenium import webdriver

from cli.harness import auditor
from ui.browser import chromium, pages

INCIDENTS = 100_000
TARGET_SECONDS = 1.0
_REPEATS = 5
# From the start of the navigation until a frame has been drawn after the load.
_SECONDS = "requestAnimationFrame(() => setTimeout(() => arguments[0](performance.now() / 1000)))"


def time_pages(browser: webdriver.Chrome, root: str, id: str) -> float:
    """Print each page's figures, and return the slowest load."""
    # Each with something that it must show.
    visits = {
        "runs": ("", "#sick article"),
        "runs, filtered": ("?name=run-4&only=errors", "#runs tbody tr"),
        "a run": ("run?run=bench", f'.row.out[title^="{GROWING}:"]'),
        "its ranks": (f"run?run=bench&rank={LOUD}", "#ranks td .apart"),
        "a layer": (f"layer?run=bench&module={GROWING}", ".plot path.line"),
        "incidents": ("incidents", "tbody tr"),
        "an incident": (f"incidents/{id}", ".plot .mark.onset"),
    }
    slowest = 0.0
    for name, (address, wanted) in visits.items():
        seconds = []
        for _ in range(_REPEATS):
            browser.get("about:blank")
            browser.get(root + address)
            seconds.append(browser.execute_async_script(_SECONDS))
            browser.find_element("css selector", wanted)
        print(
            f"  {name:<16}median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s"
        )
        slowest = max(slowest, *seconds)
    return slowest


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        fill(path := folder / "auditor.db", INCIDENTS // 2)
        id = store_large_run(path, INCIDENTS // 2)
        browser = stack.enter_context(chromium())
        with pages(folder, "--db", path) as root:
            print("from the database:")
            slowest = time_pages(browser, root, id)
        # An auditor would resume its own runs, and withdraw incidents that have no findings.
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE attempts SET auditor = 'another'")
        with auditor(folder) as (address, _), pages(folder, "--auditor", address) as root:
            print("through an auditor:")
            slowest = max(slowest, time_pages(browser, root, id))
    print(f"the slowest load took {slowest:.2f} s")
    return slowest > TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(main())
