"""Which address gives which page, and what a page says when there is no answer."""

from collections.abc import Callable

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from gradaudit_auditor.errors import AuditorError, BadRequestError, NotFoundError
from gradaudit_cli.errors import Failure, NoStoreError
from gradaudit_cli.source import Source
from gradaudit_cli.ui.pages import incident, layer, lists, run
from gradaudit_cli.ui.templating import STATIC, render
from gradaudit_cli.ui.visit import Page, Visit

_PAGES: dict[str, Callable[[Visit], Page]] = {
    "/": lists.runs_page,
    "/incidents": lists.incidents_page,
    "/incidents/{id}": incident.incident_page,
    "/run": run.run_page,
    "/layer": layer.layer_page,
}


def make_app(source: Source) -> Starlette:
    def endpoint(make: Callable[[Visit], Page]) -> Callable[[Request], Response]:
        # Afresh, since a job may have added its file to the store.
        return lambda request: _answer(request, make, source.afresh())

    def not_found(request: Request, error: Exception) -> Response:
        return _respond(request, _message("Not found", "there is no such page"), 404)

    routes = [Route(path, endpoint(make)) for path, make in _PAGES.items()]
    app = Starlette(
        routes=[*routes, Mount("/static", StaticFiles(directory=STATIC))],
        middleware=[Middleware(GZipMiddleware, compresslevel=3)],
        exception_handlers={404: not_found},
    )
    # Such a redirect would lose a proxy's prefix.
    app.router.redirect_slashes = False
    return app


def _answer(request: Request, make: Callable[[Visit], Page], source: Source) -> Response:
    try:
        with source.open() as queries:
            page = make(Visit(source, queries, {**request.query_params, **request.path_params}))
        return _respond(request, page, 200, source.gaps())
    except NoStoreError as error:
        page = _message("No runs yet", str(error), live=True)
        return _respond(request, page, 200 if make is lists.runs_page else 404)
    except NotFoundError as error:
        return _respond(request, _message("Not found", str(error), live=True), 404, source.gaps())
    except BadRequestError as error:
        return _respond(request, _message("That cannot be shown", str(error)), 400)
    except (AuditorError, Failure, OSError) as error:
        title = "The auditor does not answer" if source.auditor else "The store cannot be read"
        return _respond(request, _message(title, str(error), live=True), 503)


def _message(title: str, text: str, *, live: bool = False) -> Page:
    return Page("message.html", title, {"text": text}, live=live)


def _respond(request: Request, page: Page, status: int, gaps: list[str] | None = None) -> Response:
    root = "../" * (request.scope["path"].count("/") - 1) or "./"
    return HTMLResponse(render(page, root=root, gaps=gaps or []), status)
