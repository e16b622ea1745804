"""A real run, as people meet it: in a browser, in an exported page and in TensorBoard."""

import contextlib
import sys
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from auditor.harness import ThreadAuditor
from auditor.reports import Job, origin, progress
from cli.harness import gradaudit, in_process, query, wait_until
from deploy.rig import unavailable
from ui.browser import chromium, find_chromium, log_in, look_like, pages
from ui.reading import unsaid

JOB = Path(__file__).with_name("marked_up_job.py")
NAME = "</title><script>alert(0)</script> \"a' & b"
LAYER = "layers.<img src=x onerror=alert(1)>&amp;#?"
LINE = "x = layer(x).half().float()  # </mark></pre><script>alert(2)</script>"
PREFIX = "user/a%20b/proxy/"
# So that a live page asks again at once.
NO_PAUSES = "{ const wait = setTimeout; window.setTimeout = (then) => wait(then, 50); }"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    flags = ("--name", NAME, "--tensorboard", "events")
    result = gradaudit(folder, "exec", *flags, "--", sys.executable, JOB)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def root(folder, browser):
    with pages(folder, "--ui-url", f"https://hub.invalid/{PREFIX}") as printed:
        root = log_in(browser, printed)
        assert browser.current_url == root
        yield root


@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        unavailable("chromium and chromedriver are not installed")
    with chromium() as browser:
        yield browser


def find(browser, selector):
    return browser.find_element("css selector", selector)


def text_of(browser, selector):
    """In one step, since a live page may replace the element."""
    return browser.execute_script(
        "return document.querySelector(arguments[0])?.innerText", selector
    )


def follow(browser, action):
    """Do what leads to another page, and wait for it."""
    browser.execute_script("window.left = true")
    action()
    arrived = "return !window.left && document.readyState == 'complete'"
    wait_until(lambda: browser.execute_script(arrived), "the next page")


def check_page(browser, under):
    """It has no markup from the job, loads only its own files, and fits a phone."""
    assert browser.find_elements("css selector", "main script, img[onerror]") == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource')")
    assert [each["name"] for each in loaded if not each["name"].startswith(under)] == []
    assert browser.get_log("browser") == []
    look_like(browser, width=360, dark=True)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    dark = find(browser, "body").value_of_css_property("background-color")
    look_like(browser, width=1280)
    assert find(browser, "body").value_of_css_property("background-color") != dark


def test_from_the_list_to_the_layer_that_moved_first_and_on_to_the_line(browser, folder, root):
    first = root + PREFIX
    browser.get(first.rstrip("/"))
    check_page(browser, first)
    follow(browser, browser.find_element("link text", NAME).click)
    assert browser.title == f"{NAME} · gradaudit"
    check_page(browser, first)
    marks = browser.find_elements("css selector", ".plot:first-child .mark")
    assert {each.get_attribute("class") for each in marks} == {
        "mark error",
        "mark onset",
        "mark checkpoint",
    }
    (stands_out,) = browser.find_elements("css selector", ".heat .row.out")
    follow(browser, stands_out.click)
    assert text_of(browser, "h1") == LAYER
    assert f"weight norm of {LAYER} left its trend first" in text_of(browser, ".callout")
    # The run has ended, so it heads for no limit.
    assert text_of(browser, ".near-limit") is None
    assert query(folder, "runs")[0]["near_limit"] == []
    assert len(browser.find_elements("css selector", ".plot path.line")) == 3
    check_page(browser, first)
    follow(browser, find(browser, ".callout .headline a").click)
    assert browser.current_url == f"{first}incidents/{query(folder, 'show', 'latest')['id']}"
    assert text_of(browser, ".source mark").strip() == LINE
    assert not unsaid(in_process(folder, "show", "latest").stdout, text_of(browser, "main"))
    check_page(browser, first)


def test_the_keyboard_reads_a_curve_and_opens_a_layer_and_a_drag_zooms(browser, folder, root):
    def press(*keys):
        ActionChains(browser).send_keys(*keys).perform()

    def tab_to(selector):
        for _ in range(40):
            press(Keys.TAB)
            if browser.execute_script(f"return document.activeElement.matches('{selector}')"):
                return
        pytest.fail(f"the keyboard does not reach {selector}")

    browser.get(f"{root}run")
    tab_to(".plot .area")
    press(Keys.HOME, Keys.RIGHT)
    layer = query(folder, "layers", "latest")[0]
    assert text_of(browser, ".reading") == f"step {layer['steps'][1]}\n{layer['loss'][1]:.4g}"
    tab_to(".heat .row")
    follow(browser, lambda: press(Keys.DOWN, Keys.DOWN, Keys.ENTER))
    assert text_of(browser, "h1") == LAYER
    last = int(find(browser, ".plot .area").get_attribute("data-last"))
    drag = ActionChains(browser, duration=0).click_and_hold(find(browser, ".plot .area"))
    follow(browser, drag.move_by_offset(200, 0).release().perform)
    zoomed = [int(find(browser, ".area").get_attribute(f"data-{x}")) for x in ("first", "last")]
    assert last // 2 - 1 <= zoomed[0] < zoomed[1] < last


def test_an_exported_page_stands_alone_and_show_reads_it(browser, folder):
    file = folder / in_process(folder, "export", "latest", "--html").stdout.strip()
    browser.get(file.as_uri())
    assert text_of(browser, ".source mark").strip() == LINE
    assert find(browser, ".plot .mark.onset").is_displayed()
    assert browser.find_elements("css selector", "script, a[href]") == []
    check_page(browser, "data:")
    exported, stored = query(folder, "show", file), query(folder, "show", "latest")
    assert exported | {"job": None} == stored | {"job": None}


def test_a_page_follows_a_live_run_and_says_when_its_auditor_goes_away(browser, tmp_path):
    def wait_for(selector, words):
        wait_until(lambda: words in (text_of(browser, selector) or ""), words)

    job = Job(2)
    with contextlib.ExitStack() as stack:
        script = browser.execute_cdp_cmd(
            "Page.addScriptToEvaluateOnNewDocument", {"source": NO_PAUSES}
        )
        stack.callback(browser.get_log, "browser")
        stack.callback(browser.get, "about:blank")
        stack.callback(browser.execute_cdp_cmd, "Page.removeScriptToEvaluateOnNewDocument", script)
        with contextlib.closing(ThreadAuditor(str(tmp_path / "auditor.db"))) as auditor:
            printed = stack.enter_context(pages(tmp_path, "--auditor", auditor.addresses.listen))
            root = log_in(browser, printed)
            browser.get(f"{root}run")
            wait_for("#reason", "There are no runs")
            streams = [auditor.stream(job.batch(rank, progress(range(8)))) for rank in range(2)]
            wait_for("h1", "train running")
            streams[1].send(job.batch(1, origin(8)))
            wait_for(".callout", "at step 8 on rank 1")
        wait_for("#stale:not([hidden])", "Cannot reach the auditor")
        assert "at step 8 on rank 1" in text_of(browser, ".callout")


def test_tensorboards_reader_loads_the_history_and_the_incident(folder):
    assert in_process(folder, "layers", "latest", "--tensorboard", "afterwards").returncode == 0
    layer, incident = query(folder, "layers", "latest")[0], query(folder, "show", "latest")
    assert layer["module"] == LAYER
    for name in ("events", "afterwards"):
        events = EventAccumulator(str(folder / name), size_guidance={"tensors": 0})
        events.Reload()
        for tag, measure in ((f"weight_norm/{LAYER}", "weight_norm"), ("model/loss", "loss")):
            read = {x.step: make_ndarray(x.tensor_proto).item() for x in events.Tensors(tag)}
            known = zip(layer["steps"], layer[measure], strict=True)
            assert read == pytest.approx({at: x for at, x in known if x is not None}, rel=1e-3)
        assert len(events.Tensors("model/gradient_norm")) == incident["step"]
        (tag,) = events.PluginTagToContent("text")
        (text,) = events.Tensors(tag)
        assert text.step == incident["step"]
        assert LINE in make_ndarray(text.tensor_proto).item().decode()
