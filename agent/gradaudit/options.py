"""The agent's options, each of which is also an environment variable."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gradaudit_protos.kinds import DECLARED

ACTIONS = ("report", "skip", "stop")
SPIKE_ACTIONS = ("report", "skip")
_WITHOUT_NAMES = tuple(name for name, kind in DECLARED.items() if kind.ignore == "whole")
SILENCEABLE = tuple(name for name, kind in DECLARED.items() if kind.ignore != "never")

_PREFIX = "GRADAUDIT_"
# What the command and the connection read, beside the fields of `Options`.
_OTHER_VARIABLES = (
    "DB DISABLE FAIL_ON HOST INSECURE LAUNCH LIMIT LISTEN METRICS ON_INCIDENT READ_TOKEN"
    " READ_TOKEN_FILE REPORT RETENTION_DAYS TENSORBOARD TLS_CA TLS_CERT TLS_KEY TOKEN TOKEN_FILE"
    " UI_URL WEBHOOK"
).split()
# Kubernetes sets these in every pod, for each service whose name begins with gradaudit.
_SERVICE_VARIABLE = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_\w+)")

_SECONDS_IN = {
    unit: seconds
    for units, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w wk week weeks", 604_800),
    )
    for unit in units.split()
}
_MEGABYTES_IN = {
    prefix + suffix: 1024**power for power, prefix in enumerate("mgt") for suffix in ("", "b", "ib")
}
_AMOUNT = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"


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
    on_spike: str = "report"
    max_skips: int = 10
    deep_every: int = 1000
    stall_seconds: float = 300.0
    diagnose_seconds: float = 20.0
    capsule_mb: int = 1024
    capsules_total_mb: int = 10_240
    # Comma-separated `KIND` or `KIND:PATTERN`.
    ignore: str = ""
    # Also run the checks that compute a step again.
    check: bool = False
    # `gradaudit check` ends the job after so many updates.
    steps: int = 0

    def __post_init__(self) -> None:
        if self.on_nonfinite not in ACTIONS:
            raise OptionError(
                f"on-nonfinite must be one of {', '.join(ACTIONS)}, not {self.on_nonfinite!r}"
            )
        if self.on_spike not in SPIKE_ACTIONS:
            raise OptionError(
                f"on-spike must be one of {', '.join(SPIKE_ACTIONS)}, not {self.on_spike!r}"
            )
        sizes = ("capsule_mb", "capsules_total_mb")
        for name in (
            "max_skips",
            "deep_every",
            "steps",
            *sizes,
            "diagnose_seconds",
            "stall_seconds",
        ):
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
            convert, wanted = _READERS.get(name) or _READERS[type(default)]
            try:
                values[name] = convert(text)
            except ValueError:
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


def misspelt_variables(env: Mapping[str, str] = os.environ) -> list[str]:
    """A warning for each variable that looks meant for gradaudit, and that nothing reads."""
    known = [*(field.name.upper() for field in dataclasses.fields(Options)), *_OTHER_VARIABLES]
    warnings = []
    for name in sorted(env):
        start, _, rest = name.upper().replace("-", "_").replace("GRAD_", "GRAD", 1).partition("_")
        if not rest or not difflib.get_close_matches(start, ["GRADAUDIT"], cutoff=0.85):
            continue
        if (name == _PREFIX + rest and rest in known) or _set_by_kubernetes(name, env[name]):
            continue
        nearest = difflib.get_close_matches(rest, known, n=1, cutoff=0.7) or [
            each for each in known if each.startswith(rest) or rest.startswith(each)
        ]
        hint = f"; did you mean {_PREFIX}{nearest[0]}?" if nearest else ""
        warnings.append(f"{name} is not a variable that gradaudit reads{hint}")
    return warnings


def parse_word(text: str, words: Iterable[str]) -> str:
    """The one of `words` that differs from `text` only in case and separators, else `text`."""

    def letters(word: str) -> str:
        return re.sub(r"[\s_-]", "", word.lower())

    return next((word for word in words if letters(word) == letters(text)), text)


def parse_path(text: str) -> Path:
    """A shell leaves `~` alone in quotes, after `--flag=` and in a file of variables."""
    return Path(os.path.expanduser(text))


def parse_seconds(text: str, *, bare_unit: float | None = 1) -> float:
    """Read `90s`, `2 hours` or `1h30m`. A bare number counts in `bare_unit` seconds, if given."""
    return _quantity(text, _SECONDS_IN, bare_unit)


def _quantity(text: str, units: Mapping[str, float], bare_unit: float | None) -> float:
    text = text.strip().lower()
    if re.fullmatch(f"(?:{_AMOUNT})+", text):
        amounts = re.findall(_AMOUNT, text)
        if all(unit in units for _, unit in amounts):
            return sum(float(number) * units[unit] for number, unit in amounts)
    if bare_unit is None:
        raise ValueError(f"{text!r} has no unit")
    return _number(text) * bare_unit


def _number(text: str) -> float:
    grouped = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text)
    return float(text.replace(",", "") if grouped else text)


def _whole_number(text: str) -> int:
    # 1.000 is one to some, and a thousand to others.
    if re.fullmatch(r"\d+\.\d{3}", text) or not (number := _number(text)).is_integer():
        raise ValueError(f"{text!r} is not a whole number")
    return int(number)


def _switch(text: str) -> bool:
    return bool(("0", "false", "no", "off", "1", "true", "yes", "on").index(text.lower()) // 4)


def _megabytes(text: str) -> int:
    size = _quantity(text, _MEGABYTES_IN, 1)
    if not math.isfinite(size):
        raise ValueError(f"{text!r} is not a size")
    return math.ceil(size)


def _rules(text: str) -> str:
    rules = (rule.partition(":") for rule in _split(text))
    return ",".join(
        parse_word(kind, DECLARED) + colon + pattern.strip() for kind, colon, pattern in rules
    )


_DURATION = (parse_seconds, "a number of seconds, or a time such as 5m")
_SIZE = (_megabytes, "a number of megabytes, or a size such as 2GB")
# How a value is read and what an error calls it, by the option's name or else by its type.
_READERS: dict[object, tuple[Callable[[str], object], str]] = {
    "on_nonfinite": (lambda text: parse_word(text, ACTIONS), ""),
    "on_spike": (lambda text: parse_word(text, SPIKE_ACTIONS), ""),
    "stall_seconds": _DURATION,
    "diagnose_seconds": _DURATION,
    "capsule_mb": _SIZE,
    "capsules_total_mb": _SIZE,
    "ignore": (_rules, ""),
    "dir": (parse_path, "a path"),
    bool: (_switch, "true or false"),
    int: (_whole_number, "a whole number"),
    float: (_number, "a number"),
    str: (str, ""),
}


def _set_by_kubernetes(name: str, value: str) -> bool:
    return bool(_SERVICE_VARIABLE.fullmatch(name)) or (
        name.endswith("_PORT") and value.startswith("tcp://")
    )


def _covers(pattern: str, name: str | None) -> bool:
    return name is not None and (fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*"))


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _variable(name: str) -> str:
    return _PREFIX + name.upper()


def _flag(name: str) -> str:
    return name.replace("_", "-")
