import pytest

from deploy.rig import unavailable
from ui.browser import chromium, find_chromium


@pytest.fixture(scope="package")
def browser():
    if find_chromium() is None:
        unavailable("chromium and chromedriver are not installed")
    with chromium() as browser:
        yield browser
