"""In a browser, over a real auditor: pages follow their runs, and show what was measured."""

import contextlib
import json
import re

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

from auditor.harness import ThreadAuditor, wait_for
from auditor.reports import Job, cause, finding, history, origin, progress, site
from cli.harness import in_process, wait_until
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import Model, NearLimit
from ui.browser import log_in, look_like, pages
from ui.driving import check_page, find, follow, text_of, texts_of, wait_to_read
from ui.reading import Reader

# So that a live page asks again at once.
SHORT_PAUSES = "{ const wait = setTimeout; window.setTimeout = (then) => wait(then, 150); }"
LORA = "base_model.model.model.layers.{}.self_attn.{}_proj.lora_A.default"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def auditor(folder):
    with contextlib.closing(ThreadAuditor(str(folder / "auditor.db"))) as auditor:
        yield auditor


@pytest.fixture(scope="module")
def root(folder, auditor, browser):
    with pages(folder, "--auditor", auditor.addresses.listen) as printed:
        yield log_in(browser, printed)


@pytest.fixture
def live(browser):
    """The browser, in which pages ask again at once."""
    script = browser.execute_cdp_cmd(
        "Page.addScriptToEvaluateOnNewDocument", {"source": SHORT_PAUSES}
    )
    yield browser
    browser.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", script)


@pytest.fixture(autouse=True)
def leave_the_page(browser):
    yield
    browser.get("about:blank")
    browser.get_log("browser")
    look_like(browser, width=1280)


def job_named(name, ranks=1, attempt=1, id=None):
    return Job(ranks, id or name, run_name=name, attempt_id=f"a{attempt}", attempt_started=attempt)


def trained(steps, **fields):
    sampled = range(0, steps, max(8, steps // 16))
    layers = history(np.ones((len(sampled), 2)), steps=sampled)
    return progress(range(steps), **{"layers": layers, **fields})


def store(auditor, job, *items):
    """As a job of one rank that then ends."""
    auditor.stream(job.batch(0, *items, goodbye=True)).ack()
    auditor.end(job.run_id)


def readings(browser, title):
    area = find(browser, f'.plot[data-key="{title}"] .area')
    found = (text.split("\n") for _, text in json.loads(area.get_attribute("data-readings")))
    return {int(re.sub(r"\D", "", step)): values for step, *values in found}


def zoom(browser, first, last):
    for name, step in (("from", first), ("to", last)):
        find(browser, f"#zoom [name={name}]").clear()
        find(browser, f"#zoom [name={name}]").send_keys(step)
    follow(browser, find(browser, "#zoom button").click)


def test_a_page_follows_its_run_while_it_is_typed_in_selected_or_gone_back_to(live, auditor, root):
    job = job_named("typed")
    stream = auditor.stream(job.batch(0, trained(40)))
    wait_for(lambda: auditor.queries.history("typed"))
    live.get(f"{root}run?run=typed")

    def fault_shows(step):
        stream.send(job.batch(0, origin(step, line=step, summary=f"fault {step}"))).ack()
        wait_to_read(live, "#incidents", f"fault {step}")
        assert text_of(live, "#follow") == "Live"

    live.execute_script("getSelection().selectAllChildren(document.querySelector('#curves h2'))")
    fault_shows(10)
    assert live.execute_script("return getSelection().toString()") == "Training"
    (field := find(live, "[name=within]")).send_keys("layers.1")
    fault_shows(20)
    assert (field.get_property("value"), live.switch_to.active_element) == ("layers.1", field)
    follow(live, lambda: field.send_keys(Keys.ENTER))
    live.back()
    fault_shows(30)
    find(live, "#follow").click()
    wait_to_read(live, "#stale:not([hidden])", "Paused. This is how things stood at")
    stream.send(job.batch(0, origin(39, line=39, summary="fault 39"))).ack()
    assert (text_of(live, "#follow"), "fault 39" in text_of(live, "main")) == ("Paused", False)
    find(live, "#follow").click()
    wait_to_read(live, "#incidents", "fault 39")


def test_an_incidents_page_follows_its_job_and_its_acknowledgement(live, auditor, root, folder):
    job = job_named("watched")
    (stream := auditor.stream(job.batch(0, origin(3)))).ack()
    (incident,) = auditor.incidents(run_id="watched")
    live.get(f"{root}incidents/{incident['id']}")
    stream.send(job.batch(0, origin(3, revision=3, count=7, last_round=9))).ack()
    wait_to_read(live, "main", "7 touched")
    flags = ("--note", "known", "--auditor", auditor.addresses.listen)
    assert in_process(folder, "acknowledge", incident["id"], *flags).returncode == 0
    wait_to_read(live, ".seen-to", ": known")


def test_a_page_follows_a_restart_and_a_zoomed_address_and_the_ranks_stay_with_theirs(
    live, auditor, root
):
    first = job_named("restarted", 3)
    killed = auditor.stream(first.batch(1, trained(40)))
    for rank in (0, 2):
        auditor.stream(first.batch(rank, trained(40), goodbye=True)).ack()
    wait_for(lambda: auditor.queries.runs(run_id="restarted")[0]["ranks"] == 3)
    killed.abandon()
    auditor.end("restarted", exit_status=1)
    live.get(f"{root}run")
    drag = ActionChains(live, duration=0).click_and_hold(find(live, ".plot .area"))
    follow(live, drag.move_by_offset(100, 0).release().perform)
    sent, seen = live.current_url, readings(live, "Gradient norm")

    live.get(f"{root}run?run=restarted")
    assert text_of(live, "h1") == "restarted failed"
    for rank in range(3):
        report = trained(60, reduced_norms=[7.0] * 60)
        auditor.stream(job_named("restarted", 3, attempt=2).batch(rank, report))
    wait_to_read(live, "h1", "restarted running")
    wait_to_read(live, ".tabs [aria-current]", "Attempt 2")
    wait_to_read(live, "#ranks h2", "3 connected in attempt 2")
    assert readings(live, "Gradient norm")[59] == ["7"]
    follow(live, live.find_element("link text", "Attempt 1").click)
    assert texts_of(live, "#ranks .grid a:not(.usual)") == ["1"]

    store(auditor, job_named("newer"), trained(40))
    live.get(sent)
    assert (text_of(live, "h1"), readings(live, "Gradient norm")) == ("restarted running", seen)
    assert "attempt 1 of 2" in text_of(live, "#earlier")


def test_incidents_and_runs_are_narrowed_by_what_name_takes(browser, auditor, root):
    for name, id in (("twin", "older"), ("twin", "younger"), ("twin-b", "other")):
        store(auditor, job_named(name, id=id), origin(3, summary=id))

    def narrowed(page, text, cells):
        browser.get(root + page)
        follow(browser, lambda: find(browser, "[type=search]").send_keys(text, Keys.ENTER))
        return sorted(texts_of(browser, cells))

    assert narrowed("incidents", "twin", "td.summary") == ["older", "younger"]
    assert narrowed("incidents", "twin#older", "td.summary") == ["older"]
    assert narrowed("incidents", " twin-[ab] ", "td.summary") == ["other"]
    assert narrowed("", "twin#younger", "td.name") == ["twin"]
    assert narrowed("", "twin*", "td.name") == ["twin#older", "twin#younger", "twin-b"]


def test_of_two_models_of_one_class_the_one_that_grows_has_the_onset(
    browser, auditor, root, folder
):
    job, reports = job_named("pair"), []
    near = [NearLimit(module="layers.1", dtype="float16")]
    for key, layers in (
        ("net-9", history(np.ones((20, 2)))),
        ("net-10", history(np.outer(2.0 ** np.arange(20), [0, 1]) + 1, near_limit=near)),
    ):
        reports.append(progress(range(20), layers=layers))
        reports[-1].model = key
    fault = origin(19, model="net-10", onset={"module": "layers.1", "measure": "weight_norm"})
    batch = job.batch(0, fault, *reports)
    batch.models.extend(Model(key=x.model, class_name="Net", group_size=1) for x in reports)
    auditor.stream(batch).ack()
    wait_for(lambda: auditor.queries.runs(run_id="pair")[0]["near_limit"])
    for page, link in (
        ("", ".near-limit a"),
        ("run?run=pair", "#onset a"),
        ("incidents/" + auditor.incidents(run_id="pair")[0]["id"], ".onset a"),
    ):
        browser.get(root + page)
        follow(browser, find(browser, link).click)
        assert readings(browser, "Weight norm")[19] == ["5.243e+05"]
    browser.get(f"{root}run?run=pair")
    assert text_of(browser, "[aria-label=Models] [aria-current]") == "Net 2"
    follow(browser, browser.find_element("link text", "Net 1").click)
    assert texts_of(browser, "#onset, .near-limit, .mark") == []
    table = in_process(folder, "layers", "pair", "--auditor", auditor.addresses.listen).stdout
    assert table.splitlines()[1].split()[:2] == ["net-10", "layers.1"]
    auditor.end("pair")
    browser.get(f"{root}run?run=pair")
    assert texts_of(browser, ".near-limit") == []


def test_a_spike_stays_at_its_step_and_no_loss_is_drawn_where_none_was_measured(
    browser, auditor, root
):
    norms = [900.0 if step == 1503 else 1 + step % 3 for step in range(2300)]
    store(auditor, job_named("spiked"), trained(2300, reduced_norms=norms))
    browser.get(f"{root}run?run=spiked")
    assert 1430 in readings(browser, "Loss")
    for first, last in (("1490", "1,520"), ("1504", "1502")):
        zoom(browser, first, last)
        peaks = [
            step for step, said in readings(browser, "Gradient norm").items() if said == ["900"]
        ]
        assert (peaks, texts_of(browser, ".plot h3")) == ([1503], ["Gradient norm"])
    assert "No loss was sampled in these steps" in text_of(browser, "#curves")
    zoom(browser, "1400", "1600")
    assert list(readings(browser, "Loss")) == [1430, 1573]
    assert "L" not in find(browser, "[data-key=Loss] .line").get_attribute("d")
    zoom(browser, "soon", "")
    follow(browser, browser.find_element("link text", "Reset this view").click)
    assert text_of(browser, "h1") == "spiked finished"


def test_a_resumed_run_has_the_scripts_steps(browser, auditor, root):
    fault = origin(
        350, global_step=5350, onset={"module": "layers.1", "measure": "weight_norm", "step": 320}
    )
    store(
        auditor,
        job_named("resumed"),
        fault,
        trained(600, reduced_norms=range(600), global_step=5600),
    )
    browser.get(f"{root}run/?run=resumed")
    assert min(readings(browser, "Loss")) == 5000
    zoom(browser, "5300", "5.4k")
    assert readings(browser, "Gradient norm") == {5000 + x: [str(x)] for x in range(300, 401)}
    places = [find(browser, f".mark.{x}").get_attribute("style") for x in ("onset", "error")]
    assert places == ["left: 20%;", "left: 50%;"]
    assert "by step 320 of this attempt" in text_of(browser, "#onset")


def test_every_column_is_in_sight_and_a_refresh_keeps_the_scroll(live, auditor, root, folder):
    name, long = (
        "llama-3.1-8b-instruct-lora-r64-lr2e-4-20270102-1455",
        cause(site=site(1234, "modeling_llama_with_patches.py")),
    )
    evidence = {"weights_poisoned": True, "action": "skip"}
    near = history(np.ones((2, 1)), near_limit=[NearLimit(module=LORA.format(12, "q"))])
    for attempt in (1, 2):
        job = job_named(name, 4096, attempt)
        faults = [
            origin(
                12_345, cause=long, global_step=1_012_345, evidence=evidence, summary="why " * 40
            ),
            *(
                finding("unregistered_parameter", n, severity="warning", cause=cause(n))
                for n in range(20)
            ),
        ]
        report = progress([123_456], global_step=1_123_456, layers=near)
        (stream := auditor.stream(job.batch(4095, report, *faults, agent_errors=1))).ack()
    flags = ("--name", name, "--auditor", auditor.addresses.listen)
    seen_to = in_process(folder, "acknowledge", "latest", *flags, LOGNAME="a.rather.long.user.name")
    assert seen_to.returncode == 0
    hidden = (
        "return [...document.querySelectorAll('.table')].map(x => x.scrollWidth - x.clientWidth)"
    )
    for page, columns in (("?name=llama", 12), (f"incidents?run={name}", 12)):
        live.get(root + page)
        assert len(texts_of(live, "th")) == columns
        for width in (1920, 1280, 1000, 360):
            look_like(live, width=width, height=500)
            assert live.execute_script(hidden) == [0], (page, width)
    live.execute_script("scrollTo(0, 900); window.row = document.elementFromPoint(99, 99)")
    top = live.execute_script("return row.getBoundingClientRect().top")
    stream.send(job.batch(4095, origin(200_000, summary="the newest"))).ack()
    wait_to_read(live, "main", "the newest")
    assert live.execute_script("return row.getBoundingClientRect().top") == pytest.approx(
        top, abs=1
    )


def test_on_a_phone_a_long_name_keeps_its_number_and_a_tap_reads_a_plot(browser, auditor, root):
    modules = [LORA.format(number, part) for number in (11, 12) for part in "qv"]
    layers = history(np.full((20, 4), 2.5), modules=modules)
    store(auditor, job_named("lora"), progress(range(20), layers=layers))
    look_like(browser, width=360)
    browser.get(f"{root}run?run=lora")
    number = find(browser, ".row:nth-of-type(3) b")
    assert (number.text, number.rect["x"] > 0, number.rect["width"] > 8) == ("12", True, True)
    browser.get(f"{root}layer?run=lora&module=base_model")
    area = find(browser, ".plot .area")
    box = browser.execute_script("return arguments[0].getBoundingClientRect()", area)
    for share, step in ((0.48, 9), (0.53, 10)):
        point = {"x": box["x"] + share * box["width"], "y": box["y"] + 80}
        for kind, points in (("touchStart", [point]), ("touchEnd", [])):
            browser.execute_cdp_cmd(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": points}
            )
        wait_to_read(browser, ".reading", f"step {step}\n11.self_attn.q_proj.lora_A.default 2.5")
        reading = find(browser, ".reading")
        assert reading.is_displayed()
        assert 0 <= reading.rect["x"] <= 360 - reading.rect["width"]


def test_two_ticked_runs_lie_on_the_same_plots(live, auditor, root):
    for name, growth, version in (("pick-good", 1, "2.9"), ("pick-ill<b>", 4, "2.13")):
        norms = np.ones((20, 3))
        norms[12:, 1] *= growth
        job = Job(1, name, run_name=name, job={"torch": version})
        store(auditor, job, progress(range(20), layers=history(norms)))
    live.get(f"{root}?name=pick")
    for box in live.find_elements("css selector", "[type=checkbox]"):
        box.click()
    store(auditor, job_named("pick-later"), trained(8))
    wait_until(lambda: len(texts_of(live, "td.name")) == 3, "the new row")
    follow(live, find(live, "#compare button").click)
    assert "pick-good and pick-ill<b> part at step 12, most of all in layers.1" in text_of(
        live, "#verdict"
    )
    assert texts_of(live, "#started dd") == ["pick-good 2.9", "pick-ill<b> 2.13"]
    zoom(live, "10", "15")
    assert readings(live, "Weight norm")[12] == ["pick-good 1", "pick-ill<b> 4"]
    check_page(live, root)


def test_an_outage_and_a_refused_token_are_told_apart_and_are_not_live(live, tmp_path):
    job, db = Job(2), str(tmp_path / "auditor.db")
    with contextlib.ExitStack() as stack:
        with contextlib.closing(ThreadAuditor(db)) as auditor:
            address = auditor.addresses.listen
            root = log_in(live, stack.enter_context(pages(tmp_path, "--auditor", address)))
            live.get(f"{root}run")
            wait_to_read(live, "#reason", "There are no runs")
            auditor.stream(job.batch(1, origin(8)))
            wait_to_read(live, ".callout", "at step 8 on rank 1")
        wait_to_read(live, "#stale:not([hidden])", "Cannot reach the auditor")
        assert "at step 8 on rank 1" in text_of(live, ".callout")
        assert text_of(live, "#follow") == "Not live"
        tokens = {"report_token": "report", "read_token": "read"}
        with contextlib.closing(ThreadAuditor(db, Credentials(), listen=address, **tokens)):
            wait_to_read(live, "#stale:not([hidden])", "The auditor refuses the token")
            assert "refuses the token" in Reader(tmp_path, auditor=address)("", 403).text
            live.refresh()
            wait_to_read(live, "#follow:not([hidden])", "Not live")
