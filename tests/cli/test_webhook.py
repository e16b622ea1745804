"""What `--webhook` posts, and what it does when the other end misbehaves."""

import itertools
import socket

import pytest

from auditor.reports import origin
from auditor.story import Story
from cli.receiver import receiver
from gradaudit_auditor.defaults import complete_incident
from gradaudit_cli.commands.values import pages_address, web_address
from gradaudit_cli.wrapper import webhook


def post(url, count=1, **settings):
    story = Story(1, run_name="<!channel> ``` & <https://a.invalid|b>").send(0, origin(3))
    pager = webhook.WebhookPager(url, **settings)
    for _ in range(count):
        pager.page(complete_incident(story.only))
    pager.close()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(webhook, "_RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(webhook, "_POST_SECONDS", 0)


def test_names_stay_text_in_slack_and_a_login_becomes_a_header():
    with receiver() as (url, posts):
        post(url.replace("//", "//ana:p%40ss@"), ui_url="https://pages.invalid/")
    ((headers, body),) = posts
    assert headers["Authorization"] == "Basic YW5hOnBAc3M="
    assert body["text"].startswith("```run &lt;!channel&gt; ''' &amp; &lt;https:")
    assert body["text"].endswith(f"```\n<https://pages.invalid/incidents/{body['id']}>")
    assert body["run"].startswith("<!channel>")


@pytest.mark.parametrize(
    ("statuses", "count", "said"),
    [((429, 503), 3, ""), ((503,) * 3, 3, "503"), ((500,), 1, "500"), ((302,), 1, "302")],
)
def test_only_a_post_that_was_not_taken_is_repeated(capfd, statuses, count, said):
    with receiver(*statuses) as (url, posts):
        post(url)
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("gradaudit")]
    assert len(posts) == count
    assert [line.rpartition("got status ")[2] for line in lines] == ([said] if said else [])


def gaps(posts) -> list[float]:
    times = [float(headers["Received-At"]) for headers, _ in posts]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def test_posts_go_one_at_a_time_and_no_sooner_than_the_server_asks(monkeypatch):
    monkeypatch.setattr(webhook, "_POST_SECONDS", 0.2)
    with receiver(429, retry_after="1") as (url, posts):
        post(url, count=3)
    retried, *others = gaps(posts)
    assert retried >= 1
    assert [gap >= 0.2 for gap in others] == [True, True]


@pytest.mark.parametrize("asked", ["3600", "Fri, 31 Dec 2100 23:59:59 GMT"])
def test_a_pause_that_outlasts_the_time_limit_is_not_waited_out(capfd, asked):
    with receiver(429, retry_after=asked) as (url, posts):
        post(url, count=2)
    said = capfd.readouterr().err
    assert (len(posts), "got status 429" in said, "was not posted" in said) == (1, True, True)


def test_a_receiver_that_is_away_or_silent_is_reported_without_its_secret(capfd):
    with socket.socket() as away, socket.create_server(("127.0.0.1", 0)) as silent:
        away.bind(("127.0.0.1", 0))
        for each in (away, silent):
            post(f"http://127.0.0.1:{each.getsockname()[1]}/secret", seconds=0.3)
    said = capfd.readouterr().err
    assert "cannot reach 127.0.0.1" in said
    assert "got no answer in" in said
    assert "secret" not in said


def test_addresses_are_taken_as_people_paste_them():
    assert web_address(" HTTPS://a.invalid/é b?x=%20y\n") == "https://a.invalid/%C3%A9%20b?x=%20y"
    assert {pages_address(f"http://a.invalid/ui{end}") for end in ("", "/", "//", "/?")} == {
        "http://a.invalid/ui/"
    }
