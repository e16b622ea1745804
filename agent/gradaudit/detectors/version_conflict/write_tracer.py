"""The tracer that notes each in-place write of a replay."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.deadline import Deadline
from gradaudit.diagnose.replay.tracer import Creation, Operation, Tracer
from gradaudit.sites import Place
from gradaudit.torch_internals.engine import running_node
from gradaudit.torch_internals.tensors import reserve_storage_key, storage_key


class Writer(NamedTuple):
    kind: str
    place: Place
    op: str | None = None


class WriteTracer(Tracer):
    def __init__(self, deadline: Deadline) -> None:
        super().__init__(deadline)
        self.writes: dict[int, list[tuple[int, Writer]]] = {}
        self.names: dict[int, str] = {}
        self.written_by: dict[int, int] = {}
        self.last_started: Node | None = None
        self._reserved: list[object] = []

    def note_source(self, tensor: Tensor, *, argument: str = "", name: str = "") -> None:
        if name and (key := storage_key(tensor)):
            self.names[key] = name
            self._reserved.append(reserve_storage_key(tensor))

    def before_backward(self, nodes: list[Node]) -> None:
        super().before_backward(nodes)
        for node in nodes:
            node.register_prehook(self._note_started)

    def _note_started(self, _gradients: Any) -> None:
        self.last_started = running_node()

    def run(self, operation: Operation) -> Any:
        for tensor in operation.written:
            if key := storage_key(tensor):
                writer = Writer("user", self.position().place, operation.facts.name)
                self.writes.setdefault(key, []).append((self.operations, writer))
                self.written_by[self.operations] = key
                self._reserved.append(reserve_storage_key(tensor))
        return super().run(operation)

    def writer_after(self, storage: int, creation: Creation) -> Writer | None:
        writes = self.writes.get(storage, [])
        return next((writer for at, writer in writes if at > creation.operation), None)
