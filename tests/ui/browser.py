"""A real `gradaudit ui` and a headless Chromium, for tests, the benchmark and the README."""

import contextlib
import http.client
import os
import re
import shutil
import ssl
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from selenium import webdriver

from cli.harness import GRADAUDIT, background

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server"
    " --hide-scrollbars"
)


def find_chromium() -> tuple[str, str] | None:
    """The browser and its driver."""
    names = ("chromium", "chromium-browser", "google-chrome")
    browser, driver = (
        next(filter(None, map(shutil.which, names)), None),
        shutil.which("chromedriver"),
    )
    return (browser, driver) if browser and driver else None


@contextlib.contextmanager
def chromium() -> Iterator[webdriver.Chrome]:
    if (found := find_chromium()) is None:
        raise SystemExit("this needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = found[0]
    for flag in (*_FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"):
        options.add_argument(flag)
    if os.geteuid() == 0:  # It does not start as root otherwise.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(found[1])) as browser:
        look_like(browser, width=1280)
        yield browser


def look_like(
    browser: webdriver.Chrome,
    *,
    width: int,
    height: int = 900,
    dark: bool = False,
    scale: float = 1,
) -> None:
    screen = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    theme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [theme]})


@contextlib.contextmanager
def pages(folder: Path, *flags: object, **env: str) -> Iterator[str]:
    """Yield the address that it prints. Later flags win."""
    with background(folder, [GRADAUDIT, "ui", "--listen", "127.0.0.1:0", *flags], **env) as server:
        server.wait_for("serving pages on")
        yield re.search(r"serving pages on (\S+)", server.stderr)[1]


def log_in(browser: webdriver.Chrome, printed: str) -> str:
    """Open the printed address, and return that of the first page."""
    browser.get(printed)
    return printed.partition("?")[0]


def fetch_securely(printed: str, authority: str | Path) -> str:
    """The first page, over TLS."""
    trust = ssl.create_default_context(cafile=authority)
    client = http.client.HTTPSConnection(urlsplit(printed).netloc, context=trust)
    with contextlib.closing(client):
        client.request("GET", f"/?{urlsplit(printed).query}")
        return client.getresponse().read().decode()
