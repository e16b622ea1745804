"""`--webhook`: posts each error as JSON, with a `text` that Slack shows."""

import base64
import html
import http.client
import json
import time
import urllib.error
import urllib.request
from concurrent.futures import Future, wait
from threading import Thread
from urllib.parse import unquote, urlsplit

from gradaudit_auditor.pages import incident_page
from gradaudit_auditor.queries import Document
from gradaudit_cli.render.brief import brief
from gradaudit_cli.render.text import plain
from gradaudit_cli.wrapper.pager import PAGE_SECONDS, TICK_SECONDS, Pager

_RETRY_PAUSES = (0.5, 1.5)
# With these a server says that it has not taken the post, so another is not a second one.
_TRY_AGAIN = (429, 503)


class WebhookPager(Pager):
    """No message holds the URL, which is often a secret."""

    flag = "--webhook"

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

    def send(self, incident: Document) -> str:
        body = json.dumps(payload(incident, self._source, self._ui_url)).encode()
        began, posted = time.monotonic(), Future[str]()
        # A socket's timeout bounds neither a lookup of the name nor an answer that trickles.
        Thread(target=lambda: posted.set_result(self._post(body)), daemon=True).start()
        while wait([posted], TICK_SECONDS).not_done:
            if self.is_overdue(began):
                return f"got no answer in {time.monotonic() - began:.0f} s, and may not have paged"
        return posted.result()

    def _post(self, body: bytes) -> str:
        request = urllib.request.Request(self._url, body, self._headers)
        for pause in (*_RETRY_PAUSES, None):
            try:
                urllib.request.build_opener(_NoRedirects).open(request, None, PAGE_SECONDS).close()
            except urllib.error.HTTPError as error:
                with error:
                    failure, untaken = f"got status {error.code}", error.code in _TRY_AGAIN
            except urllib.error.URLError as error:
                failure = f"cannot reach {request.host}: {error.reason}"
                untaken = isinstance(error.reason, ConnectionRefusedError)
            except (OSError, ValueError, http.client.HTTPException) as error:
                return f"got no answer ({type(error).__name__}), and may not have paged"
            else:
                return ""
            if pause is None or not untaken:
                break
            time.sleep(pause)
        return failure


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
