"""What every request passes first: the name it used, its token, and a proxy's path prefix."""

import base64
import hmac
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    # Plots place their marks with style attributes.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self';"
    " style-src 'self' 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none';"
    " frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",
}


@dataclass(frozen=True, slots=True)
class Gate:
    app: ASGIApp
    # The names that it answers to beside loopback's own, or None for any. Otherwise a web site
    # could point its own name at loopback, and read the pages through the user's browser.
    hosts: frozenset[str] | None
    token: str = field(default="", repr=False)
    # With no slash at its end. A proxy may pass it on or strip it.
    prefix: str = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer: ASGIApp = self._refusal(Headers(scope=scope)) or self.app
        prefix = unquote(self.prefix)
        if answer is self.app and prefix and scope["path"] == prefix:
            # Links are relative, so the first page must end in a slash.
            answer = RedirectResponse(f"./{quote(prefix.rpartition('/')[2])}/")
        elif scope["path"].startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}
        await answer(scope, receive, send_with_headers)

    def _refusal(self, headers: Headers) -> Response | None:
        if self.hosts is not None and not _is_known(headers.get("host", ""), self.hosts):
            return PlainTextResponse(
                "These pages answer only to localhost. If you reach them through a proxy, start"
                " `gradaudit ui` with its address as --ui-url.\n",
                403,
            )
        offered = _token_in(headers.get("authorization", ""))
        if self.token and not hmac.compare_digest(offered, self.token.encode()):
            return PlainTextResponse(
                "Give the reading token as the password, with any user name.\n",
                401,
                {"WWW-Authenticate": 'Basic realm="gradaudit", charset="UTF-8"'},
            )
        return None


def _is_known(header: str, hosts: frozenset[str]) -> bool:
    """The port is left out, since a tunnel may have another."""
    try:
        name = (urlsplit(f"//{header}").hostname or "").removesuffix(".")
        if name in hosts or name.rpartition(".")[2] == "localhost":
            return True
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _token_in(header: str) -> bytes:
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode(errors="replace")
    try:
        return base64.b64decode(value).partition(b":")[2].strip()
    except ValueError:
        return b""
