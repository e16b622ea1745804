"""Tells apart the models of one attempt, such as the trials of a sweep."""

import math
from collections.abc import Iterable
from typing import Any

from gradaudit_protos.v1.ingest_pb2 import Model


def trial_documents(models: Iterable[Model]) -> dict[str, dict[str, Any]]:
    """By the model's key. Empty if there is only one, which needs no name."""
    numbered = [each for each in models if each.HasField("trial")]
    if len({(each.class_name, each.trial.number) for each in numbered}) < 2:
        return {}
    numbered.sort(key=lambda each: each.trial.generation)
    latest = {_recipe(each): each.trial.generation for each in numbered}
    return {
        each.key: _document(each) | {"superseded": each.trial.generation < latest[_recipe(each)]}
        for each in numbered
    }


def _recipe(model: Model) -> tuple[str, str, int]:
    """Equal for the models that one line builds again and again."""
    return model.class_name, model.trial.site.file, model.trial.site.line


def _document(model: Model) -> dict[str, Any]:
    trial, site = model.trial, model.trial.site
    has_rate = trial.HasField("learning_rate") and math.isfinite(trial.learning_rate)
    return {
        "number": trial.number,
        "learning_rate": trial.learning_rate if has_rate else None,
        "site": {"file": site.file, "line": site.line} if site.file else None,
    }
