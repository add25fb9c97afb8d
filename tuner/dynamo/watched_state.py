"""Watches the Python objects that Dynamo's guards read, so that a call need not run the guards while none has changed.

A guard is a function of the objects on its path from the frame's variables, such as `self._modules["norm"].eps`. If
each of those objects holds what it held when the guards last passed, they would pass again. For BERT that replaces some
4,500 guards by one comparison of memory. Guards on the call's arguments and on torch's settings are not covered here.

Whatever is not known to be covered raises `Unwatchable`, and the model's calls then go through Dynamo.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from tilewright import torch_compat
from tilewright.graph.weights import snapshots
from tilewright.graph.weights.snapshots import WORD_BYTES, Snapshot
from tilewright.torch_compat import frames
from tilewright.torch_compat.frames import FrameTrace, FrameVariables, Guard, GuardKind, Lookup, LookupKind

# Instances of these types, and of Python subclasses, have no state but what `_Collector.watch` covers.
_TRANSPARENT = frozenset(
    {object, type, dict, collections.OrderedDict, collections.defaultdict, list, set, tuple, frozenset, str, int, float}
    | {types.ModuleType, types.FunctionType, types.MethodType, types.CellType, types.CodeType, types.SimpleNamespace}
    | {property, staticmethod, classmethod, functools.partial, types.MappingProxyType, torch.Size}
)
# These descriptors only bind a function, or read a field of the object.
_PLAIN_DESCRIPTORS = (
    *(types.FunctionType, staticmethod, classmethod, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
_HEAP_TYPE = 1 << 9  # the flag of a class that a `class` statement may have made
_WARM_UP_CALLS = 200
_ABSENT = object()

Contents = Callable[[], Sequence[object]]


class Unwatchable(Exception):
    """The guards of a frame read something whose changes would go unseen."""


class _Expected(NamedTuple):
    """A function that lists what an object holds, and the list that it gave when the guards passed."""

    read: Contents
    items: Sequence[object]

    def holds(self) -> bool:
        """Tell whether the function still lists the very same objects."""
        items = self.read()
        return len(items) == len(self.items) and all(map(operator.is_, items, self.items))


class WatchedState:
    """The objects that the guards of one frame read. It keeps them alive. Any number of threads may use it.

    Args:
        origins: The function or bound method whose frame it is, and any other objects to watch.
        arguments: The tensors among the call's arguments.

    Attributes:
        tensor_ids: The ids of the watched tensors, which are the model's own.
        held_ids: The ids of every tensor that a watched object holds.
    """

    def __init__(
        self, trace: FrameTrace, frame: FrameVariables, origins: Iterable[object], arguments: Collection[object]
    ) -> None:
        collector = _Collector(frame, {id(argument) for argument in arguments})
        for origin in origins:
            collector.watch_entry(origin)
        collector.follow(trace)
        if (layouts := snapshots.layout_addresses(collector.tensors)) is None:
            raise Unwatchable("a tensor is of a kind that no snapshot covers")
        words = collector.words | dict.fromkeys(layouts)
        self._snapshot, self._contents_by_word = Snapshot(words), list(words.values())
        self._kept, self._polled = collector.kept, collector.polled
        contents = (expected.items for expected in (*words.values(), *self._polled) if expected is not None)
        held = itertools.chain(self._kept, *contents)
        self.held_ids = frozenset(id(item) for item in held if issubclass(type(item), torch.Tensor))
        self.tensor_ids = frozenset(map(id, collector.tensors))

    def is_unchanged(self) -> bool:
        """Tell whether the guards would find what they found before."""
        if not (self._snapshot.is_unchanged() or self._snapshot.catch_up(self._has_same_contents)):
            return False
        return all(map(_Expected.holds, self._polled))

    def _has_same_contents(self, word: int) -> bool:
        """Look into a dictionary that was written to. The old value may have been put back, or may not matter."""
        expected = self._contents_by_word[word]
        return expected is not None and expected.holds()


class _Collector:
    """Walks the paths of a frame's guards, and notes how a change to each object on them would show.

    Attributes:
        words: The addresses to compare. One that tells of writes to a dictionary maps to the expected contents.
        polled: What no word tells of, and so is read again in every call.
        kept: Every object whose address or identity is relied on.
    """

    def __init__(self, frame: FrameVariables, argument_ids: set[int]) -> None:
        self._frame, self._argument_ids = frame, argument_ids
        self.words: dict[int, _Expected | None] = {}
        self.polled: list[_Expected] = []
        self.tensors: list[torch.Tensor] = []
        self.kept: list[object] = []
        self._watched: set[int] = set()
        self._names_read: dict[int, tuple[dict[str, object], set[str]]] = {}  # for each module's globals, by their id
        # The frame's `*args` and `**kwargs` are made anew for each call.
        self._fresh_ids = {id(frame.locals[name]) for name in frame.variadic_names if name in frame.locals}

    def watch_entry(self, function: object) -> None:
        """Watch where the frame's variables come from, if not from the call: the defaults and the closure."""
        self.watch(function)
        if isinstance(function, types.MethodType):
            self.watch(function.__self__)
            self.watch_entry(function.__func__)
        elif isinstance(function, types.FunctionType):
            for cell in function.__closure__ or ():
                self.watch(cell)

    def follow(self, trace: FrameTrace) -> None:
        """Watch every object that the trace's lookups pass, and all that its guards and side effects concern."""
        self._note_name(self._frame.globals)
        for namespace, name in frames.ambient_variables():
            self._note_name(namespace, name)
        # A reset is how a user has Dynamo take up a change that it has no guard for.
        codes, code_id = frames.rewritten_codes(), self._frame.code_id
        self._watch_words(codes, lambda: [codes.get(code_id)])
        values: list[object] = []
        for lookup in trace.lookups:
            values.append(self._looked_up(lookup, None if lookup.base is None else values[lookup.base]))
            self.watch(values[-1])
        for guard in trace.guards:
            self._watch_guarded(guard, values[guard.lookup])
        for namespace, names in self._names_read.values():
            # Dynamo's code may store a global that has no guard, or load one only to return it.
            read = sorted(names | self._frame.loaded_names)
            self._watch_words(namespace, functools.partial(_values_of, namespace, read))

    def watch(self, item: object) -> None:
        """Watch an object's type, attributes and items, but not what those hold in turn."""
        if id(item) in self._watched or id(item) in self._argument_ids or id(item) in self._fresh_ids:
            return
        self._watched.add(id(item))
        self.kept.append(item)
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            assert isinstance(item, torch.Tensor)
            self.tensors.append(item)
        elif _is_transparent(kind):
            self.watch(kind)
            if kind.__flags__ & _HEAP_TYPE:  # only then can `__class__` be assigned
                self.words[id(item) + WORD_BYTES] = None
            self._watch_parts(item)

    def _watch_parts(self, item: object) -> None:
        """Watch whatever can change within one object: its items, its fields and its attributes."""
        if isinstance(item, type):
            self._watch_class(item)
            return
        if isinstance(item, types.ModuleType):
            self._note_name(vars(item))
            return
        if isinstance(item, dict):
            self._watch_words(item, functools.partial(_keys_and_values, item))
        elif isinstance(item, list | set):
            self._poll(functools.partial(_members, item))
        elif isinstance(item, types.FunctionType):
            self.watch(item.__kwdefaults__)
        elif isinstance(item, types.MappingProxyType):
            self.watch(_viewed_mapping(item))
        if fields := _field_offsets(type(item)):
            self.words |= dict.fromkeys(id(item) + offset for offset in fields)
            self.kept += gc.get_referents(item)
        if type(item).__dictoffset__:
            self._watch_attributes(item)

    def _watch_attributes(self, item: object) -> None:
        pointer = _dictionary_pointer(item)
        # A dictionary that was never asked for does not exist, and hooks are kept in thousands such as `OrderedDict()`.
        if snapshots.word_at(pointer) or not isinstance(item, dict | types.FunctionType):
            self.watch(object.__getattribute__(item, "__dict__"))
        if type(item) is not collections.OrderedDict or item:
            self.words[pointer] = None

    def _watch_class(self, kind: type) -> None:
        if not kind.__flags__ & _HEAP_TYPE:
            return
        body = range(id(kind), id(kind) + type.__basicsize__, WORD_BYTES)
        self.kept += (fields := (kind.__mro__, kind.__name__, kind.__qualname__))
        for field in fields:
            self.words |= dict.fromkeys(snapshots.pointers_to(field, body))
        for part in (vars(kind), *kind.__mro__):
            self.watch(part)

    def _watch_words(self, dictionary: Collection[object], read: Contents) -> None:
        """Watch the word that counts a dictionary's writes, and those that keep an ordered one's order."""
        offsets = [_version_offset()]
        if (earlier := self.words.get(id(dictionary) + offsets[0])) is not None:  # a module's globals, read as a whole
            read = functools.partial(_concatenated, earlier.read, read)
        if isinstance(dictionary, collections.OrderedDict) and len(dictionary) > 1:
            offsets += _order_offsets()
        self.words |= dict.fromkeys((id(dictionary) + offset for offset in offsets), _Expected(read, read()))

    def _note_name(self, namespace: dict[str, object], *names: str) -> None:
        """Watch some of a module's globals. The others may change, as a script's loop variable does."""
        self._names_read.setdefault(id(namespace), (namespace, set()))[1].update(names)

    def _poll(self, read: Contents) -> None:
        self.polled.append(_Expected(read, read()))

    def _looked_up(self, lookup: Lookup, base: object) -> object:
        """Return what a lookup gives, and poll it unless watching `base` shows every change to that."""
        if id(base) in self._argument_ids and lookup.kind is not LookupKind.TYPE:
            raise Unwatchable("a guard reads an attribute of an argument")
        try:
            value = self._frame.evaluate(lookup, base)
        except (AttributeError, LookupError, NameError, TypeError) as error:
            raise Unwatchable(f"{lookup.expression} cannot be read") from error
        if lookup.kind is LookupKind.GLOBAL:
            self._note_name(self._frame.globals, lookup.name)
        elif lookup.kind is LookupKind.ATTRIBUTE and not self._is_stored(base, lookup.name, value):
            self._poll(lambda: [getattr(base, lookup.name, _ABSENT)])
        elif lookup.kind is LookupKind.ITEM and not _has_plain_items(type(base)):
            raise Unwatchable(f"a guard reads an item of a {type(base).__name__}")
        elif lookup.kind is LookupKind.FIELD and not _is_transparent(type(base)):
            raise Unwatchable(f"a guard reads a field of a {type(base).__name__}")
        return value

    def _is_stored(self, owner: object, name: str, value: object) -> bool:
        """Tell whether an attribute, or its absence, follows from what is watched of its owner.

        Dynamo traces through a `__getattribute__` that is written in Python, so what that reads has guards of its own.
        """
        if not _is_transparent(type(owner)):
            return False
        if isinstance(owner, types.ModuleType):
            self._note_name(vars(owner), name)
            is_lazy = "__getattr__" in vars(owner) or hasattr(type(owner), "__getattr__")
            return vars(owner).get(name, _ABSENT) is value and not (value is _ABSENT and is_lazy)
        if not hasattr(type(owner), name) and getattr(owner, "__dict__", {}).get(name, _ABSENT) is value is not _ABSENT:
            return True  # this is the usual case, and `getattr_static` is slow
        stored = inspect.getattr_static(owner, name, _ABSENT)
        if stored is not _ABSENT:
            return stored is value or isinstance(stored, _PLAIN_DESCRIPTORS)
        fallback = getattr(type(owner), "__getattr__", None)
        if fallback is torch.nn.Module.__getattr__:
            for table in (torch_compat.PARAMETERS, torch_compat.BUFFERS, torch_compat.CHILDREN):
                self.watch(vars(owner).get(table))
            return True
        return fallback is None and value is _ABSENT

    def _watch_guarded(self, guard: Guard, value: object) -> None:
        if id(value) in self._fresh_ids:
            return
        if id(value) in self._argument_ids:
            if guard.kind not in (GuardKind.TYPE, GuardKind.TENSOR):
                raise Unwatchable("a guard asks more of an argument than its type and layout")
        elif guard.kind is GuardKind.EQUALITY:
            self._watch_deeply(value)
        elif guard.kind is GuardKind.ATTRIBUTE:
            self._watch_presence(value, guard.attribute)
        elif guard.kind is GuardKind.CONTENTS and not _is_transparent(type(value)):
            raise Unwatchable(f"a guard or a side effect concerns the contents of a {type(value).__name__}")

    def _watch_presence(self, owner: object, name: str) -> None:
        """Watch whether an object has an attribute."""
        descriptor = inspect.getattr_static(type(owner), name, None)
        # Dynamo has traced a property whose getter it guards, so what that reads has guards of its own.
        is_traced = isinstance(descriptor, property) and id(descriptor.fget) in self._watched
        if not (is_traced or self._is_stored(owner, name, getattr(owner, name, _ABSENT))):
            self._poll(lambda: [hasattr(owner, name)])

    def _watch_deeply(self, value: object) -> None:
        """Watch all that bears on whether a constant equals its earlier self."""
        self.watch(value)
        parts: Iterable[object] = ()
        if isinstance(value, dict):
            parts = _keys_and_values(value)
        elif isinstance(value, list | set | tuple | frozenset):
            parts = value
        elif type(value).__hash__ is None or isinstance(getattr(type(value), "__eq__", None), types.FunctionType):
            raise Unwatchable(f"a guard compares a {type(value).__name__}, which may be changed in place")
        for part in parts:
            self._watch_deeply(part)


def _is_transparent(kind: type) -> bool:
    """Tell whether every class that a type inherits from is written in Python, or is one whose state is known."""
    return all(base in _TRANSPARENT or _is_written_in_python(base) for base in kind.__mro__)


@functools.lru_cache(maxsize=256)
def _is_written_in_python(kind: type) -> bool:
    """Tell whether a class adds no state in C. One that does has a constructor or attribute access in C."""
    in_c = types.BuiltinFunctionType | types.WrapperDescriptorType
    native = any(isinstance(vars(kind).get(name), in_c) for name in ("__new__", "__getattribute__"))
    return bool(kind.__flags__ & _HEAP_TYPE) and not native


def _has_plain_items(kind: type) -> bool:
    """Tell whether indexing runs no Python, so that it gives what the container holds."""
    return _is_transparent(kind) and not isinstance(getattr(kind, "__getitem__", None), types.FunctionType)


def _field_offsets(kind: type) -> Sequence[int]:
    """List where an instance keeps the pointers that can be assigned to: a function's, a cell's, and `__slots__`."""
    if kind is types.FunctionType:  # what follows the list of weak references changes as the interpreter warms up
        return range(object.__basicsize__, kind.__weakrefoffset__, WORD_BYTES)
    if kind is types.CellType:
        return [object.__basicsize__]
    native = next(base for base in kind.__mro__ if base in _TRANSPARENT)
    added = range(native.__basicsize__, kind.__basicsize__, WORD_BYTES)
    return [] if native.__itemsize__ else [offset for offset in added if offset != kind.__weakrefoffset__]


def _viewed_mapping(view: Mapping[str, object]) -> object:
    """Return the dictionary behind a read-only view, such as a class's `__dict__`."""
    (mapping,) = gc.get_referents(view)
    if not _has_plain_items(type(mapping)):
        raise Unwatchable(f"a guard reads a view of a {type(mapping).__name__}")
    return mapping


def _keys_and_values(dictionary: dict[object, object]) -> list[object]:
    kind = collections.OrderedDict if isinstance(dictionary, collections.OrderedDict) else dict
    return [part for item in list(kind.items(dictionary)) for part in item]


def _concatenated(first: Contents, second: Contents) -> list[object]:
    return [*first(), *second()]


def _values_of(namespace: Mapping[str, object], names: Sequence[str]) -> list[object]:
    return [namespace.get(name, _ABSENT) for name in names]


def _members(container: list[object] | set[object]) -> list[object]:
    return list.copy(container) if isinstance(container, list) else list(set.__iter__(container))


def _dictionary_pointer(item: object) -> int:
    """Return the address at which an object keeps the pointer to its `__dict__`."""
    address: int = _get_dictionary_pointer()(item)
    return address


@functools.cache
def _get_dictionary_pointer() -> Callable[[object], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))


@functools.cache
def _version_offset() -> int:
    """Find the word of a dictionary that every write changes (PEP 509). Later releases of Python do without it."""

    class Probe:
        attribute = 0

        def count(self) -> None:
            self.attribute += 1

    (probe := Probe()).count()
    attributes = vars(probe)
    body = range(id(attributes) + object.__basicsize__, id(attributes) + dict.__basicsize__, WORD_BYTES)
    changed = snapshots.changed_by(lambda: attributes.update(attribute=0), body)
    # An assignment to an attribute takes other ways, and yet others once the interpreter has specialised its code.
    if len(changed) != 1 or not all(snapshots.changed_by(probe.count, changed) for _ in range(_WARM_UP_CALLS)):
        raise Unwatchable("this Python's dictionaries do not count their writes")
    return changed[0] - id(attributes)


@functools.cache
def _order_offsets() -> list[int]:
    """Find the words of an ordered dictionary that `move_to_end` changes. One of them counts such moves."""
    probe = collections.OrderedDict(first=0, second=0)
    body = range(id(probe) + dict.__basicsize__, id(probe) + type(probe).__basicsize__, WORD_BYTES)
    return [address - id(probe) for address in snapshots.changed_by(lambda: probe.move_to_end("first"), body)]
