"""A real run, as people meet it: in a browser, in an exported page and in TensorBoard."""

import sys
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from cli.harness import gradaudit, in_process, query
from ui.browser import log_in, pages
from ui.driving import check_page, find, follow, text_of
from ui.reading import unsaid

JOB = Path(__file__).with_name("marked_up_job.py")
NAME = "</title><script>alert(0)</script> \"a' & b"
LAYER = "layers.<img src=x onerror=alert(1)>&amp;#?"
LINE = "x = layer(x).half().float()  # </mark></pre><script>alert(2)</script>"
PREFIX = "user/a%20b/proxy/"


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
    assert not unsaid(
        in_process(folder, "show", "latest", "--all").stdout, text_of(browser, "main")
    )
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
