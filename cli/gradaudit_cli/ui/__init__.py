"""The pages of `gradaudit ui` and of `export --html`. Only this file imports none of the extra."""

import importlib.util

from gradaudit_cli.errors import Failure

_LIBRARIES = ("jinja2", "matplotlib", "starlette", "uvicorn")


def require_libraries(what: str) -> None:
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise Failure(
            f"{what} needs the extra gradaudit[ui]: run `pip install '.[ui]'` in gradaudit's"
            f" folder, or `pip install {' '.join(missing)}`"
        )
