"""Which address gives which page, and what a page says when there is no answer."""

from collections.abc import Callable
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from gradaudit_auditor.errors import AuditorError, BadRequestError, NotFoundError, RefusedError
from gradaudit_cli.errors import Failure, NoStoreError
from gradaudit_cli.source import Source
from gradaudit_cli.ui.pages import compare, incident, layer, lists, run
from gradaudit_cli.ui.templating import STATIC, render
from gradaudit_cli.ui.visit import Page, Visit, address

_PAGES: dict[str, Callable[[Visit], Page]] = {
    "/": lists.runs_page,
    "/incidents": lists.incidents_page,
    "/incidents/{id}": incident.incident_page,
    "/run": run.run_page,
    "/layer": layer.layer_page,
    "/compare": compare.compare_page,
}
# The parameters that say what a page is about. The others only change how it is shown.
_SUBJECTS = ("run", "attempt", "model", "module")


def make_app(source: Source) -> Starlette:
    def endpoint(make: Callable[[Visit], Page]) -> Callable[[Request], Response]:
        # Afresh, since a job may have added its file to the store.
        return lambda request: _answer(request, make, source.afresh())

    routes = [Route(path, endpoint(make)) for path, make in _PAGES.items()]
    app = Starlette(
        routes=[*routes, Mount("/static", StaticFiles(directory=STATIC))],
        middleware=[Middleware(GZipMiddleware, compresslevel=3)],
        exception_handlers={404: _no_such_page},
    )
    # Starlette's own redirect would lose a proxy's prefix.
    app.router.redirect_slashes = False
    return app


def _answer(request: Request, make: Callable[[Visit], Page], source: Source) -> Response:
    parameters = {name: request.query_params.getlist(name) for name in request.query_params}
    parameters |= {name: [value] for name, value in request.path_params.items()}
    try:
        with source.open() as queries:
            try:
                page, status = make(Visit(source, queries, parameters)), 200
            except NotFoundError as error:
                page, status = _message(request, "Not found", error), 404
        return _respond(request, page, status, source.gaps())
    except NoStoreError as error:
        page = _message(request, "No runs yet", error)
        return _respond(request, page, 200 if make is lists.runs_page else 404)
    except BadRequestError as error:
        return _respond(request, _message(request, "That cannot be shown", error), 400)
    except RefusedError as error:
        reason = f"{error}; start `gradaudit ui` with the auditor's GRADAUDIT_READ_TOKEN"
        return _respond(request, _message(request, "The auditor refuses the token", reason), 403)
    except (AuditorError, Failure, OSError) as error:
        title = "The auditor does not answer" if source.auditor else "The store cannot be read"
        return _respond(request, _message(request, title, error), 503)


def _no_such_page(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if (bare := path.rstrip("/")) not in (path, ""):
        target = "../" * (len(path) - len(bare)) + quote(bare.rpartition("/")[2])
        return RedirectResponse(target + (request.url.query and f"?{request.url.query}"))
    return _respond(request, _message(request, "Not found", "there is no such page"), 404)


def _message(request: Request, title: str, text: object) -> Page:
    """It links to the same page without the rest of its address, in case that was mistyped."""
    given = request.query_params
    subject = {name: given.getlist(name) for name in _SUBJECTS if name in given}
    retry = given.keys() - {*subject, "token"} and request.scope["path"] in _PAGES
    back = address(request.scope["path"].lstrip("/"), subject) if retry else None
    return Page("message.html", title, {"text": str(text), "back": back})


def _respond(request: Request, page: Page, status: int, gaps: list[str] | None = None) -> Response:
    root = "../" * (request.scope["path"].count("/") - 1) or "./"
    return HTMLResponse(render(page, root=root, gaps=gaps or [], status=status), status)
