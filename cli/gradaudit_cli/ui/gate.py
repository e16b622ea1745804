"""What every request passes first: the name it used, its token, and a proxy's path prefix."""

import base64
import hashlib
import hmac
import ipaddress
import zlib
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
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


@dataclass(frozen=True, kw_only=True, slots=True)
class Gate:
    """Lets in a request that has either token, or any request if there is neither."""

    app: ASGIApp
    # The names that it answers to beside loopback's own, or None for any. Otherwise a web site
    # could point its own name at loopback, and read the pages through the user's browser.
    hosts: frozenset[str] | None
    # The one that the user configured, and the one made for this process's printed address.
    reading_token: str = field(default="", repr=False)
    own_token: str = field(default="", repr=False)
    # With no slash at its end. A proxy may pass it on or strip it.
    prefix: str = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        cookie = self._cookie_for(request)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS | cookie)
            await send(message)

        answer: ASGIApp = self._refusal(request) or self.app
        prefix = unquote(self.prefix)
        if answer is self.app and prefix and scope["path"] == prefix:
            # Links are relative, so the first page must end in a slash.
            answer = RedirectResponse(f"./{quote(prefix.rpartition('/')[2])}/")
        elif scope["path"].startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}
        await answer(scope, receive, send_with_headers)

    @property
    def _tokens(self) -> list[str]:
        return [each for each in (self.reading_token, self.own_token) if each]

    def _refusal(self, request: HTTPConnection) -> Response | None:
        if self.hosts is not None and not _is_known(request.headers.get("host", ""), self.hosts):
            return PlainTextResponse(
                "These pages answer only to localhost. If you reach them through a proxy, start"
                " `gradaudit ui` with its address as --ui-url.\n",
                403,
            )
        offered = (
            _digest(request.query_params.get("token", "")),
            _digest(_token_in(request.headers.get("authorization", ""))),
            request.cookies.get(self._cookie_name(request), ""),
        )
        if not self._tokens or any(map(self._accepts, offered)):
            return None
        if self.reading_token:
            return PlainTextResponse(
                "These pages need the reading token. Give it as the password, with any user"
                " name.\n",
                401,
                {"WWW-Authenticate": 'Basic realm="gradaudit", charset="UTF-8"'},
            )
        return PlainTextResponse(
            "These pages need a token. Open the whole address that `gradaudit ui` printed as it"
            " started.\n",
            401,
        )

    def _accepts(self, digest: str) -> bool:
        offered = digest.encode(errors="replace")
        return any(hmac.compare_digest(offered, _digest(each).encode()) for each in self._tokens)

    def _cookie_for(self, request: HTTPConnection) -> dict[str, str]:
        """The header that keeps a browser logged in, if its address has a right token."""
        if not self._accepts(digest := _digest(request.query_params.get("token", ""))):
            return {}
        # Behind a proxy, other paths of the same host may be other people's.
        proxied = self.prefix and not _is_known(request.headers.get("host", ""), frozenset())
        cookie = Response()
        cookie.set_cookie(
            self._cookie_name(request),
            digest,
            path=self.prefix if proxied else "/",
            secure=request.scope["scheme"] == "https",
            httponly=True,
        )
        return {"Set-Cookie": cookie.headers["set-cookie"]}

    def _cookie_name(self, request: HTTPConnection) -> str:
        """A browser shares its cookies between ports, and each port may be another `ui`."""
        place = request.headers.get("host", "") + self.prefix
        return f"gradaudit-{zlib.crc32(place.encode()):08x}"


def _is_known(header: str, hosts: frozenset[str]) -> bool:
    """The port is left out, since a tunnel may have another."""
    try:
        name = (urlsplit(f"//{header}").hostname or "").removesuffix(".")
        if name in hosts or name.rpartition(".")[2] == "localhost":
            return True
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _digest(token: str) -> str:
    """A cookie holds this, since the reading token itself also opens the auditor."""
    return hashlib.sha256(token.strip().encode(errors="replace")).hexdigest()


def _token_in(header: str) -> str:
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "bearer":
        return value
    try:
        return base64.b64decode(value).partition(b":")[2].decode()
    except ValueError:
        return ""
