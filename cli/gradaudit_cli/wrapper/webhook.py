"""`--webhook`: posts each error as JSON, with a `text` that Slack shows."""

import base64
import html
import http.client
import json
import time
import urllib.error
import urllib.request
from concurrent.futures import Future, wait
from email.utils import parsedate_to_datetime
from threading import Thread
from urllib.parse import unquote, urlsplit

from gradaudit_auditor.pages import incident_page
from gradaudit_auditor.queries import Document
from gradaudit_cli.render.brief import brief
from gradaudit_cli.render.text import plain
from gradaudit_cli.wrapper.pager import PAGE_SECONDS, TICK_SECONDS, Pager

# Slack takes one post a second.
_POST_SECONDS = 1.0
_RETRY_PAUSES = (1.0, 2.0)
# With these a server says that it has not taken the post, so another is not a second one.
_TRY_AGAIN = (429, 503)

# What went wrong, if anything did, and after how many seconds to try again, if at all.
_Answer = tuple[str, float | None]


class WebhookPager(Pager):
    """No message holds the URL, which is often a secret."""

    flag = "--webhook"
    at_once = 1

    def __init__(
        self, url: str, *, source: str = "", ui_url: str = "", seconds: float = PAGE_SECONDS
    ) -> None:
        """`source` holds the flags with which `show` finds an incident."""
        super().__init__(seconds)
        parts = urlsplit(url)
        login, _, address = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=address).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "gradaudit"}
        if login:
            encoded = base64.b64encode(unquote(login).encode()).decode()
            self._headers["Authorization"] = f"Basic {encoded}"
        self._source = source
        self._ui_url = ui_url
        self._not_before = 0.0

    def send(self, incident: Document) -> str:
        body = json.dumps(payload(incident, self._source, self._ui_url)).encode()
        began, failure = time.monotonic(), "was not posted: its turn did not come in time"
        for pause in (*_RETRY_PAUSES, 0):
            while time.monotonic() < self._not_before:
                if self.is_overdue(began) or self._not_before > began + self._seconds:
                    return failure
                time.sleep(TICK_SECONDS)
            if (answer := self._post_in_time(body, began)) is None:
                return f"got no answer in {time.monotonic() - began:.0f} s, and may not have paged"
            failure, retry_after = answer
            wait_for = 0 if retry_after is None else max(pause, retry_after)
            self._not_before = time.monotonic() + max(_POST_SECONDS, wait_for)
            if retry_after is None:
                break
        return failure

    def _post_in_time(self, body: bytes, began: float) -> _Answer | None:
        posted = Future[_Answer]()
        # A socket's timeout bounds neither a lookup of the name nor an answer that trickles.
        Thread(target=lambda: posted.set_result(self._post(body)), daemon=True).start()
        while wait([posted], TICK_SECONDS).not_done:
            if self.is_overdue(began):
                return None
        return posted.result()

    def _post(self, body: bytes) -> _Answer:
        request = urllib.request.Request(self._url, body, self._headers)
        try:
            urllib.request.build_opener(_NoRedirects).open(request, None, PAGE_SECONDS).close()
        except urllib.error.HTTPError as error:
            with error:
                asked = _seconds_in(error.headers.get("Retry-After", ""))
                return f"got status {error.code}", asked if error.code in _TRY_AGAIN else None
        except urllib.error.URLError as error:
            refused = isinstance(error.reason, ConnectionRefusedError)
            return f"cannot reach {request.host}: {error.reason}", 0 if refused else None
        except (OSError, ValueError, http.client.HTTPException) as error:
            return f"got no answer ({type(error).__name__}), and may not have paged", None
        return "", None


def _seconds_in(retry_after: str) -> float:
    """The header is a number of seconds or a date. 0 if it is neither."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET that has no body, and call that a success."""

    def redirect_request(self, *arguments: object, **named: object) -> None:
        return None


def payload(incident: Document, source: str, ui_url: str) -> Document:
    """The incident's JSON, with `text`, and `url` if its page has an address."""
    url = ui_url + incident_page(incident["id"]) if ui_url else None
    lines = [f"run {incident['run']}", *brief(incident, source)]
    # In a code block, with these escaped, a name can neither format, link nor mention anyone.
    block = html.escape("\n".join(map(plain, lines)).replace("`", "'"), quote=False)
    text = f"```{block}```" + (f"\n<{html.escape(url, quote=False)}>" if url else "")
    return incident | {"text": text, "url": url}
