"""A run's history and incidents as an event file, which TensorBoard reads."""

import importlib.util
import math
import os
import socket
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gradaudit.run_dir.files import make_private_folder
from gradaudit_auditor.queries import Document
from gradaudit_cli.errors import USAGE_STATUS, Failure
from gradaudit_cli.norm_points import norm_points
from gradaudit_cli.step_numbers import StepNumbers

_TEXT_WIDTH = 100
_SUFFIX = ".gradaudit"
_OWN_FOLDER = "gradaudit"

# The attempt's step, and the values by tag.
Point = tuple[int, dict[str, float]]


def check_folder(folder: Path) -> None:
    """Refuse at once what could otherwise fail only after hours of training."""
    if importlib.util.find_spec("tensorboard") is None:
        raise Failure("--tensorboard needs the package: pip install tensorboard", USAGE_STATUS)
    try:
        make_private_folder(folder)
    except OSError as error:
        raise Failure(f"--tensorboard cannot use {folder}: {error.strerror}") from None


class EventFile:
    """Takes a growing history again and again, and writes each point and incident once."""

    def __init__(self, folder: Path) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self.path = folder / f"{name}{_SUFFIX}"
        self._given = folder
        # The latest step written, by attempt, model and series.
        self._reached: dict[tuple[str, str, str], int] = {}
        self._incidents: set[tuple[str, str]] = set()

    def add(
        self, histories: Sequence[Document], incidents: Iterable[Document], *, final: bool
    ) -> None:
        """Until the `final` call, what may still change is held back."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._make_way()
        summaries = [*self._of_histories(histories, final), *self._of_incidents(incidents, final)]
        if not summaries:
            return
        with self.path.open("ab") as file:
            events: list[Document] = [] if file.tell() else [{"file_version": "brain.Event:2"}]
            events += [{"step": step, "summary": {"value": own}} for step, own in summaries]
            writer = RecordWriter(file)
            for fields in events:
                writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def _make_way(self) -> None:
        """Start afresh in a folder of its own, once another program writes events beside this.

        TensorBoard takes a folder for one run, and stops reading a file when it finds a later one.
        """
        folder = self.path.parent
        if folder == self._given and any(
            not f.name.endswith(_SUFFIX) for f in folder.glob("*tfevents*")
        ):
            make_private_folder(folder / _OWN_FOLDER)
            self.path = folder / _OWN_FOLDER / self.path.name
            self._reached, self._incidents = {}, set()

    def _of_histories(
        self, histories: Sequence[Document], final: bool
    ) -> Iterator[tuple[int, Any]]:
        for number, history in enumerate(histories):
            # A script's first model keeps its tags when a second one appears.
            suffix = f"_{number + 1}" if number else ""
            # The script's numbers, so that the curves line up with its own.
            numbers = StepNumbers.of(history)
            series = {"norms": _norm_points(history, final), "layers": _layer_points(history)}
            for name, points in series.items():
                key = (history["attempt"], history["model"], name)
                for step, values in points:
                    if step > self._reached.get(key, -1):
                        self._reached[key] = step
                        tags = (tag.replace("/", f"{suffix}/", 1) for tag in values)
                        pairs = zip(tags, values.values(), strict=True)
                        scalars = [{"tag": tag, "simple_value": x} for tag, x in pairs]
                        yield int(numbers(step)), scalars

    def _of_incidents(
        self, incidents: Iterable[Document], final: bool
    ) -> Iterator[tuple[int, Any]]:
        from gradaudit_cli.render.explanation import explain

        for incident in incidents:
            key = (incident["id"], incident["severity"])
            if key in self._incidents or (incident["diagnosing"] and not final):
                continue
            self._incidents.add(key)
            # Text is shown as Markdown, in which an indented block stays as it is.
            text = textwrap.indent(explain(incident, _TEXT_WIDTH).plain, "    ")
            value = {
                "tag": f"incidents/{incident['kind']}_{incident['id']}",
                "metadata": {"plugin_data": {"plugin_name": "text"}},
                "tensor": {"dtype": "DT_STRING", "string_val": [text.encode(errors="replace")]},
            }
            steps = (incident["global_step"], incident["step"], 0)
            yield next(step for step in steps if step is not None), [value]


def _norm_points(history: Document, final: bool) -> Iterator[Point]:
    for point in norm_points(history, int)[: None if final else -1]:
        if not math.isnan(point.high):
            yield int(point.high_step), {"model/gradient_norm": point.high}


def _layer_points(history: Document) -> Iterator[Point]:
    from gradaudit_auditor.correlate.layers import MEASURES, OF_THE_MODEL, Layers
    from gradaudit_auditor.stored_json import from_fields

    layers = from_fields(Layers, history["layers"]).documents() if history["layers"] else []
    if not layers:
        return
    series = {f"model/{name}": layers[0][name] for name in OF_THE_MODEL}
    for layer in layers:
        series |= {f"{name}/{layer['module'] or '(root)'}": layer[name] for name in MEASURES}
    for at, step in enumerate(layers[0]["steps"]):
        yield step, {tag: values[at] for tag, values in series.items() if values[at] is not None}
