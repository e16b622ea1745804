"""The agent's options, each of which is also an environment variable."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gradaudit_protos.kinds import DECLARED

ACTIONS = ("report", "skip", "stop")
_WITHOUT_NAMES = tuple(name for name, kind in DECLARED.items() if kind.ignore == "whole")
SILENCEABLE = tuple(name for name, kind in DECLARED.items() if kind.ignore != "never")


class OptionError(ValueError):
    """An option has a value that cannot be used."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    """`deep_every` is read from `GRADAUDIT_DEEP_EVERY`, and so on."""

    auditor: str = ""
    name: str = ""
    run_id: str = ""
    dir: Path = Path(".gradaudit")
    on_nonfinite: str = "report"
    max_skips: int = 10
    deep_every: int = 1000
    stall_seconds: float = 300.0
    diagnose_seconds: float = 20.0
    capsule_mb: int = 1024
    capsules_total_mb: int = 10_240
    # Comma-separated `KIND` or `KIND:PATTERN`.
    ignore: str = ""

    def __post_init__(self) -> None:
        if self.on_nonfinite not in ACTIONS:
            raise OptionError(
                f"on-nonfinite must be one of {', '.join(ACTIONS)}, not {self.on_nonfinite!r}"
            )
        sizes = ("capsule_mb", "capsules_total_mb")
        for name in ("max_skips", "deep_every", *sizes, "diagnose_seconds", "stall_seconds"):
            value = getattr(self, name)
            if not 0 <= value < math.inf:
                raise OptionError(f"{_flag(name)} must be 0 or more, not {value}")
        if self.stall_seconds == 0:
            raise OptionError("stall-seconds must be more than 0")
        for address in _split(self.auditor) or filter(None, [self.auditor]):
            host, _, port = address.rpartition(":")
            if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
                raise OptionError(f"auditor must be HOST:PORT, not {address!r}")
        for rule in _split(self.ignore):
            kind, _, pattern = rule.partition(":")
            if pattern and kind in _WITHOUT_NAMES:
                raise OptionError(
                    f"ignore takes no pattern for {kind}, which concerns a whole model"
                )
            if kind not in SILENCEABLE:
                raise OptionError(
                    f"ignore takes KIND or KIND:PATTERN with one of {', '.join(SILENCEABLE)},"
                    f" not {rule!r}"
                )

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ, **overrides: Any) -> "Options":
        """Read the environment. An override that is not None takes a variable's place."""
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        if unknown := sorted(overrides.keys() - defaults.keys()):
            raise OptionError(f"unknown option {unknown[0]!r}; there are {', '.join(defaults)}")
        values: dict[str, Any] = {}
        for name, default in defaults.items():
            given = overrides.get(name)
            if isinstance(given, list | tuple):
                given = ",".join(given)
            text = (env.get(_variable(name), "") if given is None else str(given)).strip()
            if not text:
                continue
            convert: Any = type(default)
            try:
                values[name] = convert(text)
            except ValueError:
                wanted = "a whole number" if convert is int else "a number"
                source = _variable(name) if given is None else _flag(name)
                raise OptionError(f"{source} must be {wanted}, not {text!r}") from None
        values["dir"] = values.get("dir", defaults["dir"]).absolute()
        return cls(**values)

    def to_env(self) -> dict[str, str]:
        return {_variable(name): str(value) for name, value in dataclasses.asdict(self).items()}

    def ignores(self, kind: str, *names: str | None) -> bool:
        """Whether a rule covers `kind` as a whole, or one of these parameters or modules."""
        for rule in _split(self.ignore):
            rule_kind, _, pattern = rule.partition(":")
            if rule_kind == kind and (not pattern or any(_covers(pattern, n) for n in names)):
                return True
        return False


def disabled(env: Mapping[str, str] = os.environ) -> bool:
    return env.get("GRADAUDIT_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def _covers(pattern: str, name: str | None) -> bool:
    return name is not None and (fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*"))


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _variable(name: str) -> str:
    return f"GRADAUDIT_{name.upper()}"


def _flag(name: str) -> str:
    return name.replace("_", "-")
