"""A copy of each Python object that a replay reaches. Aliases stay aliases."""

import collections
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from torch import Tensor, nn

from gradaudit.deadline import ReplayStopped
from gradaudit.diagnose.isolation import kinds
from gradaudit.diagnose.isolation.code import CodeCopies
from gradaudit.diagnose.isolation.proxies import Deferred, Sink
from gradaudit.record.variables import Variable
from gradaudit.tensors.nested import ATOMS

# An object that lies more references than this from a module or a function is copied at first use.
_DEPTH = 3
# So is a container of more objects than this.
_LONGEST = 2048
# A larger array is shared, and cannot be written.
_ARRAY_BYTES = 64 << 20
_CONTAINERS: tuple[Any, ...] = (
    *(collections.OrderedDict, collections.defaultdict, dict),
    *(collections.deque, list, set),
)
_BY_IDENTITY: tuple[Any, ...] = (object.__hash__, Tensor.__hash__)
_QUICK_TO_COPY = sys.stdlib_module_names | {"numpy", "torch"}
_CACHED_FUNCTION = type(functools.cache(len))


class Copies:
    def __init__(
        self,
        of_tensor: Callable[[Tensor], Tensor],
        on_module: Callable[[nn.Module, nn.Module], None],
        untraced: Callable[[], AbstractContextManager[None]],
        rewound: Iterable[Variable],
        *,
        may_share: bool,
        keeps_classes: bool,
    ) -> None:
        """Unless it `may_share` them, using an object that cannot be copied ends the replay."""
        self._of_tensor, self._on_module, self._untraced = of_tensor, on_module, untraced
        self._may_share = may_share
        self.code = CodeCopies(self.of, self.remember, rewound, keeps_classes=keeps_classes)
        # By id: the real object, which is held so that the id stays its own, and its copy.
        self.made: dict[int, tuple[Any, Any]] = {}
        # The classes of the objects that the replay has used, though they are the script's own.
        self.shared: list[str] = []

    def remember(self, real: Any, copy: Any) -> Any:
        self.made[id(real)] = real, copy
        self.made[id(copy)] = copy, copy
        return copy

    def clear(self) -> None:
        """Break the cycles among them, so that their tensors are freed now."""
        self.code.clear()
        for real, copy in self.made.values():
            if copy is not real and issubclass(type(real), nn.Module):
                vars(copy).clear()
        self.made.clear()

    def of(self, real: Any) -> Any:
        with self._untraced():
            return self._of(real, _DEPTH)

    def of_arguments(self, given: Any) -> Any:
        """A tuple or dict whose lists are copied at once, however long."""
        for each in given.values() if isinstance(given, dict) else given or ():
            if type(each) is list and id(each) not in self.made:
                with self._untraced():
                    self._container(each, list, _DEPTH, at_once=True)
        return self.of(given)

    def _of(self, real: Any, depth: int) -> Any:
        if (kind := type(real)) in ATOMS or kind is Deferred:
            return real
        if known := self.made.get(id(real)):
            return known[1]
        if issubclass(kind, Tensor):
            return self.remember(real, self._of_tensor(real))
        if issubclass(kind, tuple):
            return self._tuple(real, depth)
        if (copy := self._of_code(real, kind)) is not None:
            return self.remember(real, copy)
        treatment = kinds.treatment_of(kind)
        if treatment == kinds.SHARED:
            return real
        if treatment == kinds.SILENCED or kinds.is_output_file(real):
            return self.remember(real, Sink())
        if treatment == kinds.NOT_COPYABLE:
            return self._not_copyable(real)
        if issubclass(kind, nn.Module):
            self._on_module(real, copy := self._instance(real, _DEPTH))
            return copy
        if base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
            return self._container(real, base, depth)
        if "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].ndarray):
            return self.remember(real, _array(real))
        return self._instance(real, depth) if depth else self._deferred(real)

    def _of_code(self, real: Any, kind: type) -> Any:
        """None for anything that is not code, nor a mere reference to something else."""
        if kind is FunctionType:
            return self.code.function(real)
        if issubclass(kind, type):
            return self.code.kind(real)
        if kind is CellType:
            return self.code.cell(real)
        if issubclass(kind, ModuleType):
            if kinds.is_tracker(real.__name__):
                return Sink()
            return self.code.module(real) if kinds.is_users_module(real) else real
        if kind is MethodType:
            return MethodType(self.of(real.__func__), self.of(real.__self__))
        if kind is BuiltinMethodType:
            owner = self.of(real.__self__)
            if type(owner) is Deferred:
                return lambda *args, **kwargs: getattr(owner, real.__name__)(*args, **kwargs)
            return real if owner is real.__self__ else getattr(owner, real.__name__)
        if kind in (staticmethod, classmethod):
            return kind(self.of(real.__func__))
        if kind is property:
            return property(self.of(real.fget), self.of(real.fset))
        if kind is _CACHED_FUNCTION:
            return functools.cache(self.of(real.__wrapped__))
        if kind is weakref.ref:
            return real if (target := real()) is None else weakref.ref(self.of(target))
        return self.of(real.__repr__.__self__) if kind in weakref.ProxyTypes else None

    def _tuple(self, real: Any, depth: int) -> Any:
        items = [self._of(each, depth) for each in real]
        if all(a is b for a, b in zip(items, real, strict=True)):
            return real
        is_structure = hasattr(real, "n_fields")  # As what `torch.max` returns.
        return type(real)(items) if is_structure else tuple.__new__(type(real), items)

    def _container(self, real: Any, base: Any, depth: int, *, at_once: bool = False) -> Any:
        """Another thread may be filling it, so its items are taken in one go."""
        is_mapping = issubclass(base, dict)
        items = list(base.items(real) if is_mapping else base.__iter__(real))
        if len(items) > _LONGEST and not at_once:
            if not ATOMS.issuperset(map(type, base.values(real) if is_mapping else items)):
                return self._deferred(real, base)
        copy = self.remember(real, base.__new__(self.of(type(real))))
        if is_mapping:
            for key, value in items:
                key = self._of(key, _DEPTH) if type(key).__hash__ in _BY_IDENTITY else key
                base.__setitem__(copy, key, self._of(value, depth))
        else:
            copies = [self._of(each, depth) for each in items] if base is not set else items
            base.__init__(copy, copies, *([real.maxlen] if base is collections.deque else ()))
        if base is collections.defaultdict:
            copy.default_factory = self.of(real.default_factory)
        if type(real) is not base:
            self._fill(copy, real, depth)
        return copy

    def _instance(self, real: Any, depth: int) -> Any:
        try:
            copy: Any = object.__new__(self.code.without_finalizer(self.of(type(real))))
        except TypeError:  # Its state lies in C.
            return self._as_pickle_would(real, depth)
        self._fill(self.remember(real, copy), real, depth - 1)
        return copy

    def _fill(self, copy: Any, real: Any, depth: int) -> None:
        """It runs no code of the object's class."""
        if type(real).__dictoffset__:
            state = object.__getattribute__(real, "__dict__").copy()
            copies = {name: self._of(value, depth) for name, value in state.items()}
            object.__getattribute__(copy, "__dict__").update(copies)
        for kind in (each for each in type(real).__mro__ if "__slots__" in vars(each)):
            for name, slot in vars(kind).items():
                if type(slot) is MemberDescriptorType and hasattr(real, name):
                    object.__setattr__(copy, name, self._of(slot.__get__(real), depth))

    def _as_pickle_would(self, real: Any, depth: int) -> Any:
        if depth < _DEPTH and type(real).__module__.partition(".")[0] not in _QUICK_TO_COPY:
            return self._deferred(real)  # It may be a tokenizer, with megabytes to write and read.
        try:
            make, arguments, *more = real.__reduce_ex__(4)
            copy = self.remember(real, make(*self._of(arguments, _DEPTH)))
            if more and (state := more[0]) is not None:
                restore = getattr(copy, "__setstate__", None) or vars(copy).update
                restore(self._of(state, _DEPTH))
        except Exception:  # Its own code has refused.
            return self._not_copyable(real)
        return copy

    def _deferred(self, real: Any, container: Any = None) -> Deferred:
        def resolve() -> Any:
            if container is None or id(real) in self.made:
                return self.of(real)
            with self._untraced():
                return self._container(real, container, 0, at_once=True)

        return Deferred(type(real), resolve)

    def _not_copyable(self, real: Any) -> Any:
        def resolve() -> Any:
            if not self._may_share:
                raise ReplayStopped(f"it uses a {type(real).__name__}, which cannot be copied")
            self.shared.append(type(real).__name__)
            return real

        return self.remember(real, Deferred(type(real), resolve))


def _array(real: Any) -> Any:
    if real.nbytes <= _ARRAY_BYTES:
        return real.copy(order="K")
    view = real.view()
    view.flags.writeable = False
    return view
