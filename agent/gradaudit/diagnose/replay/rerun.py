"""Running the log's entries again, on copies, in this process alone."""

import functools
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit import sites
from gradaudit.backends.base.sharded import Sharded
from gradaudit.deadline import Deadline, ReplayStopped
from gradaudit.diagnose.isolation.sandbox import Sandbox
from gradaudit.diagnose.replay.argument_names import argument_name
from gradaudit.diagnose.replay.places import MethodPlaces
from gradaudit.diagnose.replay.tracer import Tracer, call_entry
from gradaudit.diagnose.replay.whole_weights import WholeWeights
from gradaudit.guard import from_signal_handler
from gradaudit.hooks.events import Instead, Reaction, Receiver
from gradaudit.hooks.route import ROUTE
from gradaudit.model.backend import Backend
from gradaudit.record.entries import BACKWARD, MODEL, SCALE, Entry, ExternalTensor, Slot
from gradaudit.sites import Place
from gradaudit.tensors import graph, nested
from gradaudit.tensors.values import is_finite
from gradaudit.torch_internals.compiler import compiler_loaded, has_compiled, no_compiled_autograd
from gradaudit.torch_internals.engine import next_node_number
from gradaudit.torch_internals.modes import no_dispatch_modes
from gradaudit.torch_internals.modules import buffer_table
from gradaudit.torch_internals.tensors import is_freed, node_of, storage_key


class Finished(ReplayStopped):
    """The replay has what it came for."""


class Replay(Receiver):
    """Without a tracer the step runs as it did in training, compiled code included."""

    replaying = True

    def __init__(
        self,
        entries: Sequence[Entry],
        models: Sequence[Backend],
        device: torch.device,
        deadline: Deadline,
        tracer: Tracer | None,
        *,
        for_an_error: bool,
        made_up_weights: bool = False,
        weights: Mapping[int, Tensor] | None = None,
    ) -> None:
        """With `made_up_weights`, a sharded model needs no peer, and computes other values.

        `weights` are used in place of the parameters that have these ids.
        """
        self._tracer = tracer
        earlier = {key: value for each in models for key, value in each.earlier_weights().items()}
        earlier |= weights or {}
        rewound = (variable for entry in entries for variable in entry.variables)
        self.sandbox = Sandbox(
            earlier, rewound, self._untraced, traced=tracer is not None, for_an_error=for_an_error
        )
        self.tensors, self._copy_of = self.sandbox.tensors, self.sandbox.copy_of
        for model in models:
            self.sandbox.module_paths |= model.network.module_paths()
        self._weights = WholeWeights(
            self._untraced,
            self._copy_of,
            self._note_leaf,
            self._note_weight,
            made_up=made_up_weights,
        )
        self.values: dict[Slot, Tensor] = {}
        # Why the replay did not reach its end, or an empty string.
        self.failure = ""
        self.error: BaseException | None = None
        self.first_nodes: dict[Entry, int] = {}
        self.losses: dict[Entry, Tensor] = {}
        self.doubts: list[str] = []
        # The watched parameters that got a gradient.
        self.reached: set[str] = set()
        # Called with each result of a model's call that the step still holds, and the replay's.
        self.on_result: Callable[[Tensor, Tensor], None] | None = None
        self.offloads = False
        # Compiled code runs in eager mode, as it always does under a tracer.
        self.is_eager = tracer is not None
        self.backwards = 0
        # The roots of the latest backward that began, which may be a checkpoint's.
        self.roots: list[Tensor] = []
        self._entries = entries
        self._models = models
        self._others = Sharded.besides(models)
        self._callable = [*models, *self._others]
        self._device = device
        self._deadline = deadline
        self._depth = 0
        self._watched: dict[int, str] = {}
        self._on_bad_gradient: Callable[[str, Tensor], None] | None = None
        self._found = self._in_main_grad = False
        self._methods = MethodPlaces(models)
        self._names: dict[int, str] = {}
        self.on_loss: Callable[[Tensor], None] | None = None
        # Called with the name and each gradient of a watched parameter.
        self.on_gradient: Callable[[str, Tensor], None] | None = None

    def watch_gradients(self, model: Backend, found: Callable[[str, Tensor], None]) -> None:
        """Stop after the first backward that gives one of its parameters a non-finite gradient."""
        self._on_bad_gradient, self._in_main_grad = found, model.network.has_main_grad
        self._watched = dict(model.network.names)
        for name, each in model.network.parameters.items():
            self._watched[id(self.tensors.of(each))] = name

    def run(self, keep: Sequence[Slot] = (), then: Callable[[], None] | None = None) -> None:
        """`then` runs inside the sandbox, while the slots in `keep` still have their values."""
        parameters = (p for model in self._callable for p in model.network.parameters.values())
        devices = [self._device, *(each.device for each in parameters)]
        diverted = ROUTE.diverted_to(self, traced=self._tracer is not None)
        with diverted, self.sandbox.entered(devices):
            try:
                for model in self._callable:
                    model.prepare_replay(self._copy_of)
                with (
                    self._deadline.enforced(),
                    self._traced(),
                    self._offloading(),
                    self._weights.put_into(self._models, self._others),
                ):
                    self._run_entries(keep)
            except Finished:
                pass
            except ReplayStopped as stopped:
                self.failure = str(stopped)
            except (Exception, SystemExit) as error:
                if from_signal_handler(error):
                    raise
                self.error = error.with_traceback(None)
                self.failure = f"it raised {type(error).__name__}: {str(error)[:300]}"
            finally:
                if self._tracer is not None:
                    self._tracer.close()
            self.doubts = self.sandbox.doubts()
            if self._weights.one_at_a_time and has_compiled():
                self.doubts.append("compiled code cannot run on weights that are borrowed in turn")
            if then is not None:
                then()
        self.values.clear()
        self.roots = []

    @contextmanager
    def _traced(self) -> Iterator[None]:
        tracer = self._tracer
        with ExitStack() as stack:
            if self.is_eager and compiler_loaded():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(no_compiled_autograd())
            if tracer is not None:
                tracer.own_storages = self.tensors.own_storages
                tracer.modules = self.sandbox.module_paths
                tracer.generator = self.sandbox.generators.torch
                for network in (model.network for model in self._models):
                    for name, tensor in (network.parameters | network.named_tensors()).items():
                        stand_in = self.tensors.of(tensor)
                        self._names[id(tensor)] = self._names[id(stand_in)] = name
                        tracer.note_source(stand_in, name=name)
                tracer.written_gradients = self.tensors.written_gradients
                stack.enter_context(tracer.seeing_kernels())
                stack.enter_context(tracer)
            yield

    def _offloading(self) -> AbstractContextManager[object]:
        """The copies are traced, so a value is still followed when it comes back."""

        def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
            computed = storage_key(tensor) in self.tensors.own_storages
            return tensor.detach().to(
                "cpu", copy=True
            ) if computed else tensor.detach(), tensor.device

        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved[0].to(saved[1]))
        return hooks if self.offloads else nullcontext()

    def _untraced(self) -> AbstractContextManager[None]:
        return nullcontext() if self._tracer is None else self._tracer.pausing()

    def _note_leaf(self, parameter: Tensor, leaf: Tensor) -> None:
        self.tensors.adopt(leaf)
        if id(parameter) in self._watched:
            self._watched[id(leaf)] = self._watched[id(parameter)]

    def _note_weight(self, parameter: Tensor, whole: Tensor) -> None:
        if self._tracer is not None:
            self._tracer.note_source(whole, name=self._names.get(id(parameter), ""))

    def _run_entries(self, keep: Sequence[Slot]) -> None:
        uses = Counter(slot for entry in self._entries for slot in entry.inputs) + Counter(keep)
        escaped_tensors = defaultdict(list)
        for slot in uses:
            if isinstance(slot, ExternalTensor) and slot.source is not None:
                escaped_tensors[slot.source].append(slot)
        for entry in self._entries:
            self._deadline.check()
            if self._tracer is not None:
                self._tracer.made.clear()
            with self._untraced():
                arguments = self._arguments(entry)
                self._restore_state(entry, arguments[1])
            # A tensor lives as long as it did in the step: until its last use, or in the graph.
            uses.subtract(entry.inputs)
            for slot in entry.inputs:
                if uses[slot] <= 0:
                    self.values.pop(slot, None)
            outputs = nested.find(self._execute(entry, *arguments), longest=entry.longest)
            if entry.outputs and len(outputs) != len(entry.outputs):
                raise ReplayStopped("a call returned something else than it did in the step")
            for made, output in zip(entry.outputs, outputs, strict=False):
                if made is not None and uses[made] > 0:
                    self.values[made] = output
                live = made.tensor() if made and made.tensor and entry.models else None
                if live is not None and self.on_result is not None:
                    with self._untraced():
                        self.on_result(live, output)
            for external in escaped_tensors.get(entry.number, ()):
                self._bind(external)
            del arguments, outputs

    def _bind(self, external: ExternalTensor) -> None:
        """Find the replay's own version of a tensor that left a call by an attribute or a hook."""
        made = (each() for each in self._tracer.made) if self._tracer is not None else ()
        with self._untraced():
            alike = [
                tensor
                for tensor in made
                if tensor is not None
                and (node := node_of(tensor)) is not None
                and (node.name(), tensor.shape) == (external.node_name, external.value.shape)
            ]
            if len(alike) > 1:
                alike = [each for each in alike if _close(each, external.value)]
        if alike:
            self.values[external] = alike[-1]

    def _arguments(self, entry: Entry) -> tuple[Any, Any]:
        def value_of(slot: Slot, _path: str) -> Tensor:
            if slot not in self.values:
                if not isinstance(slot, ExternalTensor):
                    raise ReplayStopped("the start of the step is no longer on record")
                self.values[slot] = self._materialize(slot, entry)
            return self.values[slot]

        args, kwargs = (
            nested.replace(each, Slot, value_of, longest=entry.longest)
            for each in self.sandbox.copy_arguments(entry.args, entry.kwargs)
        )
        return args, kwargs

    def _materialize(self, external: ExternalTensor, entry: Entry) -> Tensor:
        if (whole := self._weights.in_place_of(external.value)) is not None:
            return whole
        if is_freed(external.value):
            raise ReplayStopped("it needs a tensor whose memory has been freed")
        if external.is_weight or isinstance(external.value, nn.Parameter):
            return self.tensors.of(external.value)
        tensor = self.tensors.clone(external.value) if external.copied else external.value.data
        if external.requires_grad:
            with torch.enable_grad():
                tensor = tensor.requires_grad_()
                self.tensors.by_real[id(tensor)] = tensor
                tensor = tensor.clone() if external.has_history else tensor
        self.tensors.note_pair(external.storage, tensor)
        if self._tracer is not None:
            self._tracer.own_storages.add(storage_key(tensor) * external.has_history)
            # What was computed with gradients is not the batch, and its making is not on record.
            name = "" if external.has_history else argument_name(external, entry)
            if any(model.was_received(external.storage) for model in self._models):
                self._tracer.note_received(tensor)
                self._watched[id(tensor)] = "the gradient of the stage's input"
            else:
                self._tracer.note_source(tensor, argument=name)
        return tensor

    def _restore_state(self, entry: Entry, kwargs: Any) -> None:
        if entry.random is not None:
            self.sandbox.restore_random_state(entry.random)
        if entry.generator_state is not None:
            kwargs["generator"].set_state(entry.generator_state)
        for module, name, _, value, _ in entry.buffers:
            self._restore_buffer(buffer_table(self._copy_of(module)), name, value)
        if entry.kind == BACKWARD:
            self._undo_flags_of_side_calls(entry)
        for module, name, value in entry.attributes:
            state = self.sandbox.state_of(module)
            if isinstance(value, Tensor):
                value = self.tensors.copy_in_place_of(state.get(name), value)
            state[name] = value
        self._weights.uncover()
        self.sandbox.rewind(entry.variables)
        if (root := entry.module) is not None:
            if entry.forward is not None:
                self.sandbox.state_of(root)["forward"] = self._copy_of(entry.forward)
            if entry.training is not None and entry.training != getattr(root, "training", None):
                for module in root.modules():
                    self.sandbox.state_of(module)["training"] = entry.training
        if self._tracer is not None:
            self._tracer.entry_place = Place(entry.stack, self._methods.module_at(entry.stack))
            self._tracer.entry_moment = entry.number
            self._tracer.entry_generator = kwargs.get("generator")

    def _undo_flags_of_side_calls(self, backward: Entry) -> None:
        """A checkpoint recomputes with its forward's flags, not a later reference pass's."""
        trained: dict[tuple[nn.Module, str], bool] = {}
        switched = set()
        for entry in itertools.takewhile(lambda each: each is not backward, self._entries):
            for module, name, value in entry.attributes:
                if type(value) is bool and entry.grad_enabled:
                    trained[module, name] = value
                    switched.discard((module, name))
                elif type(value) is bool and trained.get((module, name), value) != value:
                    switched.add((module, name))
        for module, name in switched:
            self.sandbox.state_of(module)[name] = trained[module, name]

    def _restore_buffer(self, table: dict[str, Tensor | None], name: str, value: Tensor) -> None:
        buffer = table.get(name)
        fits = buffer is not None and buffer.shape == value.shape
        if buffer is not None and fits and storage_key(buffer) in self.tensors.own_storages:
            buffer.data.copy_(value)
            restored = buffer
        else:
            restored = table[name] = self.tensors.copy_in_place_of(buffer, value)
        known = self._names[id(restored)] = self._names.get(id(buffer), name)
        if self._tracer is not None:
            self._tracer.note_source(restored, name=known)

    def _execute(self, entry: Entry, args: Any, kwargs: Any) -> Any:
        self.first_nodes[entry] = next_node_number()
        if entry.loss is not None:
            with self._untraced():
                self.losses[entry] = nested.find((args, kwargs))[0].detach().clone()
        if entry.kind == SCALE:  # A replay runs at scale 1.
            return args[0]
        if entry.kind == BACKWARD:
            function: Any = torch.autograd.backward
        elif entry.kind == MODEL:
            if entry.contains_backward:
                raise ReplayStopped("the model's forward runs its own backward")
            function = None if self.is_eager else self._copy_of(entry.target.compiled_wrapper())
            if function is None:
                function, args, kwargs = (
                    entry.target.call_locally,
                    (self._copy_of, args, kwargs),
                    {},
                )
        else:
            function = self._copy_of(entry.target)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(entry.grad_enabled))
            for device in {"cpu", self._device.type}:
                dtype = (entry.autocast or {}).get(device)
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            result = call_entry(function, args, kwargs)
        if self._tracer is not None:
            self._tracer.number_nodes()
        return result

    # What the patches report while the script's code runs again

    def original_of(self, module: Any) -> Any:
        return self.sandbox.original_of(module)

    def model_call(self, args: Any, kwargs: Any) -> Reaction:
        real = self.original_of(args[0])
        if (model := next((m for m in self._callable if m.wrapper() is real), None)) is None:
            return Instead(lambda _original, args, kwargs: args[0].module(*args[1:], **kwargs))
        return Instead(
            lambda _original, args, kwargs: model.call_locally(self._copy_of, args[1:], kwargs)
        )

    def sharded_call(self, args: Any, kwargs: Any) -> Reaction:
        return (
            None if self.original_of(args[0]) in self._prepared else Instead(_refuse_sharded_call)
        )

    @functools.cached_property
    def _prepared(self) -> set[nn.Module]:
        sharded = (each for each in self._callable if each.sharded_weights())
        return {module for each in sharded for module in each.network.modules()}

    def function_apply(self, args: Any, kwargs: Any) -> Reaction:
        tracer, function = self._tracer, args[0]
        if tracer is None or tracer.paused:
            return None
        tracer.begin_function(function, nested.find((args[1:], kwargs)))
        return lambda result, _error: tracer.end_function(nested.find(result))

    def compiled_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        """One of torch's own, as flex attention is, has no line inside. It stays compiled."""
        code = getattr(inspect.unwrap(function), "__code__", None)
        if self._tracer is None or code is None or not sites.is_torch_or_agent(code.co_filename):
            return None
        return Instead(functools.partial(self._run_compiled, self._tracer, code.co_name))

    def _run_compiled(
        self, tracer: Tracer, name: str, compiled: Any, args: Any, kwargs: Any
    ) -> Any:
        with tracer.opaque(name, tensors := nested.find((args, kwargs))):
            tracer.begin_node()
            with no_dispatch_modes(), torch.compiler.set_stance("default"):
                result = compiled(*args, **kwargs)
            tensors[:] = nested.find(result)[:1]
        self.tensors.own_storages.update(map(storage_key, tensors))
        return result

    def graph_replayed(self, args: Any, kwargs: Any) -> Reaction:
        return Instead(_refuse_graph)

    def zero_grad(self, args: Any, kwargs: Any) -> Reaction:
        return Instead(lambda *_: None)

    def scale_loss(self, args: Any, kwargs: Any) -> Reaction:
        return Instead(lambda _original, args, kwargs: (*args[1:], *kwargs.values())[0])

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        raise Finished

    def grad(self, args: Any, kwargs: Any) -> Reaction:
        tracer = self._tracer
        if tracer is None:
            return None
        self.roots = nested.find(args[0] if args else kwargs.get("outputs"))
        tracer.before_backward(list(graph.nodes_behind(self.roots)))
        if all(entry.kind != BACKWARD for entry in self._entries):  # This takes its place.
            self._tell_of_loss()
        tracer.creating_graph = bool(kwargs.get("create_graph") or any(args[4:5]))
        return lambda _result, _error: setattr(tracer, "creating_graph", False)

    def _tell_of_loss(self) -> None:
        if self.on_loss is not None and not self._depth:
            with self._untraced():
                for root in self.roots:
                    self.on_loss(root)

    def backward(self, args: Any, kwargs: Any) -> Reaction:
        return Instead(self._backward)

    def _backward(self, original: Callable[..., Any], args: Any, kwargs: Any) -> None:
        names = ("tensors", "grad_tensors", "retain_graph", "create_graph")
        given = dict(zip(names, args, strict=False)) | kwargs
        self.roots = nested.find(given["tensors"])
        if not any(root.requires_grad for root in self.roots):
            return  # Its model has been frozen since.
        nodes = list(graph.nodes_behind(self.roots))
        leaves = graph.leaves_of(nodes)
        ours = set(map(id, self.tensors.by_real.values())) - self.tensors.by_real.keys()
        # A checkpoint reads the gradients of the leaves that it made for its own backward.
        real = [
            leaf
            for leaf in leaves
            if id(leaf) not in ours
            and (isinstance(leaf, nn.Parameter) or not (self._depth or self._is_own(leaf)))
        ]
        if self._tracer is not None:
            self._tracer.before_backward(nodes)
            self._tracer.creating_graph = bool(given.get("create_graph"))
        self._tell_of_loss()
        retain = given.get("retain_graph") or given.get("create_graph")
        self._depth += 1
        try:
            if real:  # Nothing may accumulate into a tensor of the script's.
                gradients = torch.autograd.grad(
                    self.roots, leaves, given.get("grad_tensors"), retain, allow_unused=True
                )
                for leaf, gradient in zip(leaves, gradients, strict=True):
                    self._check(leaf, gradient)
            else:
                freed = [leaf for leaf in leaves if id(leaf) in ours or id(leaf) in self._watched]
                hooks = [leaf.register_post_accumulate_grad_hook(self._free) for leaf in freed]
                original(*args, **kwargs)
                for hook in hooks:
                    hook.remove()
        finally:
            self._depth -= 1
        if not self._depth:
            self.backwards += 1
            # Another stage of this rank may have made the value, and have its backward later.
            enough = self._found and not any(each.receives_activations for each in self._models)
            if enough or self._entries[-1].contains_backward:
                raise Finished

    def _is_own(self, leaf: Tensor) -> bool:
        key = storage_key(leaf)
        return id(leaf) in self.tensors.by_real or key in self.tensors.own_storages

    def _free(self, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        self._check(leaf, gradient)

    def _check(self, leaf: Tensor, gradient: Tensor | None) -> None:
        name = self._watched.get(id(leaf))
        if name is not None and gradient is not None and self._on_bad_gradient is not None:
            self.reached.add(name)
            with self._untraced():
                if (own := self.tensors.main_grad_of(leaf)) is not None:
                    gradient = own if self._in_main_grad and own.any() else gradient
                if self.on_gradient is not None:
                    self.on_gradient(name, gradient)
                if not is_finite(gradient):
                    self._found = True
                    self._on_bad_gradient(name, gradient)
                if own is not None:
                    own.zero_()


def _refuse_sharded_call(*_: Any) -> None:
    raise ReplayStopped("it calls a sharded module that is not audited")


def _refuse_graph(*_: Any) -> None:
    raise ReplayStopped("it replays a CUDA graph, which would overwrite the script's results")


def _close(first: Tensor, second: Tensor) -> bool:
    comparable = first.dtype == second.dtype and first.layout == second.layout == torch.strided
    return comparable and torch.allclose(first, second, rtol=1e-3, atol=1e-8, equal_nan=True)
