"""Loads the agent in each Python process of a wrapped job, once that process imports torch.

The wrapper puts this folder first on PYTHONPATH. It runs in any interpreter that the job starts,
so it imports next to nothing and lets no error of its own through.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start(launch: str) -> None:
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if restarted and os.path.exists(os.path.join(launch, "stopped")):
        os._exit(86)
    open(os.path.join(launch, "python"), "a").close()
    if find_spec("gradaudit") is None:
        raise ImportError("gradaudit is not installed there")
    from gradaudit.hooks.imports import when_imported

    when_imported("torch", lambda: _attach_all(launch))
    if _is_a_replay(launch):
        from gradaudit.confirm import begin

        begin(launch)


def _attach_all(launch: str) -> None:
    try:
        open(os.path.join(launch, "torch"), "a").close()
        from gradaudit.startup.patches import install

        install(automatic=True)
    except Exception as error:
        _decline(launch, error)


def _decline(launch: str, error: Exception) -> None:
    try:
        os.makedirs(os.path.join(launch, "declined"), exist_ok=True)
        with open(os.path.join(launch, "declined", "load.txt"), "w") as file:
            file.write(f"the agent cannot load in {sys.executable}: {error}")
    except OSError:
        pass
    if _is_a_replay(launch):  # With no agent to end it, the script would train.
        os._exit(1)


def _is_a_replay(launch: str) -> bool:
    return os.path.exists(os.path.join(launch, "replay.json"))


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have found without this one."""
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _launch = os.environ.get("GRADAUDIT_LAUNCH")
    try:
        _run_hidden_sitecustomize()
    finally:
        if _launch:
            try:
                _start(_launch)
            except Exception as _error:
                _decline(_launch, _error)
