"""The cells of the notebook or IPython shell that this process may be."""

import linecache
import os
import sys
from typing import Any

UNNAMED = "notebook"


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def is_notebook() -> bool:
    return _shell() is not None


def cell_name(file: str) -> str:
    """Such as `Cell In[3]`, for the file that Python knows a cell by. Empty for any other."""
    name_of = getattr(getattr(_shell(), "compile", None), "format_code_name", lambda _: None)
    return " ".join(name_of(file) or ())


def cell_files() -> list[str]:
    return list(filter(cell_name, list(linecache.cache))) if is_notebook() else []


def script_name() -> str:
    """What a job is known by."""
    return (notebook_file() or UNNAMED) if is_notebook() else sys.argv[0]


def is_a_notebooks(script: str) -> bool:
    return script == UNNAMED or script.endswith(".ipynb")


def notebook_file() -> str:
    """Empty unless Jupyter or VS Code has said which one it is."""
    told = vars(sys.modules["__main__"]).get("__vsc_ipynb_file__")
    return os.path.basename(str(told or os.environ.get("JPY_SESSION_NAME", "")))
