"""The expressions of a tensor program. They are immutable, and equal when their structure is.

A value is an `Expr`. An index or an extent is a `Size`: an int, or an `Index`, which is a polynomial
over loop variables, run-time sizes and a few other atoms. A tensor is an `Expr` too (see tensors.py).
"""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from tilewright.errors import InputError

Size = Any  # int | Index
_Type = TypeVar("_Type")

HALVES = ("float16", "bfloat16")
REALS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
DTYPES = (*REALS, *INTEGERS, "bool")
# Whole numbers of any size, stored as codes.py says. A cast to them rounds down, and they are computed as float32.
CODES = "codes"
TENSORS = ("input", "compute", "reduce", "attention")
COMPARISONS = ("lt", "le", "eq", "ne")
TRANSCENDENTAL = ("exp", "expm1", "log", "log2", "log10", "log1p", "erf", "tanh", "sin", "cos", "pow")
# What a kernel sets its failure flag to.
BAD_INDEX, ZERO_DIVISOR = 1, 2
# The number of operands, and the dtypes that they may have.
OPERATIONS: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(("add", "sub", "mul", "fmod"), (2, (*REALS, *INTEGERS))),
    **dict.fromkeys(("floordiv", "truncdiv"), (2, INTEGERS)),
    **dict.fromkeys(("min", "max", *COMPARISONS), (2, DTYPES)),
    **dict.fromkeys(("and", "or", "xor"), (2, (*INTEGERS, "bool"))),
    **dict.fromkeys(("neg", "abs"), (1, (*REALS, *INTEGERS))),
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "sqrt", *TRANSCENDENTAL), (1, REALS)),
    **dict.fromkeys(("div", "pow"), (2, REALS)),
    "not": (1, (*INTEGERS, "bool")),
}


# Each kind of node, and the names of its arguments in the order in which they are stored.
FIELDS: dict[str, tuple[str, ...]] = {
    **{op: ("value",) if count == 1 else ("left", "right") for op, (count, _) in OPERATIONS.items()},
    "const": ("number",),
    "select": ("condition", "if_true", "if_false"),
    **dict.fromkeys(("cast", "index", "negative"), ("value",)),
    # The atoms of an index.
    **dict.fromkeys(("var", "sym"), ("name",)),
    **dict.fromkeys(("quotient", "remainder", "least", "most"), ("left", "right")),
    "clamp": ("value", "low", "high"),
    "checked": ("value", "bound"),
    # Tensors, and an element of one: see tensors.py.
    "input": ("shape", "name", "strides"),
    "compute": ("shape", "body"),
    "reduce": ("shape", "body", "kind", "over"),
    "attention": ("shape", "q", "k", "v", "bias", "causal", "scale"),  # a 1 follows if it is narrow
    "load": ("tensor",),  # its `indices` follow
    # Only in loop nests: see nests.py.
    "read": ("buffer", "offset"),
    "write": ("buffer", "offset", "value"),
    "slot": ("slot",),
    "fold": ("slot", "kind", "value"),
}


class _Field(Generic[_Type]):
    """An argument of a node, by its name in `FIELDS`."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name, self._places = name, {op: names.index(name) for op, names in FIELDS.items() if name in names}

    def __get__(self, node: Expr, _: type) -> _Type:
        try:
            return node.args[self._places[node.op]]  # type: ignore[no-any-return]
        except KeyError:
            raise AttributeError(f"a {node.op} node has no {self._name}") from None


def _operator(op: str, swapped: bool = False) -> Callable[[Expr, Any], Expr]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


class Expr:
    """A node of the IR. `variables` are the loop variables that it depends on; a tensor has none, since it binds its
    own. `args` is for code that treats all operands alike."""

    __slots__ = ("args", "dtype", "key", "op", "variables")

    name, kind, buffer = (_Field[str]() for _ in range(3))
    shape, strides, over = (_Field[tuple[Size, ...]]() for _ in range(3))
    condition, if_true, if_false, body, tensor, q, k, v, scale = (_Field["Expr"]() for _ in range(9))
    # These hold a value or a size, by the kind of node.
    value, left, right, low, high, bound, offset, number, slot, bias, causal = (_Field[Any]() for _ in range(11))

    def __init__(self, op: str, dtype: str, *args: Any) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        named = op in ("var", "sym")
        self.key: str = f"{op}:{args[0]}" if named else _digest(f"{op}:{dtype}:{_key(args)}")
        self.variables: frozenset[str] = frozenset(args if op == "var" else () if op in TENSORS else variables_of(args))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __repr__(self) -> str:
        if self.op in TENSORS:
            return f"<{self.op} {self.dtype} {self.shape}>"
        return str(self.args[0]) if self.op in ("var", "sym", "const") else f"{self.op}{self.args}".replace(",)", ")")

    def __bool__(self) -> bool:
        raise InputError("a value is not known while the program is described; use select in place of if")

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(op, True) for op in ("add", "sub", "mul", "div"))
    __lt__, __le__, __and__, __or__ = map(_operator, ("lt", "le", "and", "or"))
    __gt__, __ge__ = _operator("lt", True), _operator("le", True)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    @property
    def indices(self) -> tuple[Size, ...]:
        """Of a load."""
        return self.args[1:]

    def __getitem__(self, indices: Any) -> Expr:
        """An element of a tensor. Outside it, the nearest element is read."""
        indices = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        if self.op not in TENSORS or len(indices) != len(self.shape):
            raise InputError(f"{self!r} cannot be read at {len(indices)} indices")
        if not all(isinstance(index, int | Index) for index in indices):
            raise InputError("an index must be an integer expression of the axes; make a value one with checked")
        return Expr("load", self.dtype, self, *indices)


Monomial = tuple[Expr, ...]


class Index:
    """Arithmetic gives a plain int wherever the result is constant."""

    __slots__ = ("key", "terms", "variables")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: [atom.key for atom in term[0]]))
        self.key: str = "+".join(f"{factor}*{_key(atoms)}" for atoms, factor in self.terms.items())
        self.variables: frozenset[str] = frozenset(variables_of(tuple(terms)))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __repr__(self) -> str:
        parts = ("*".join(map(str, (*[f][: f != 1 or not atoms], *atoms))) for atoms, f in reversed(self.terms.items()))
        return " + ".join(parts).replace("+ -", "- ")

    def __add__(self, other: Size) -> Size:
        return polynomial((*self.terms.items(), *terms_of(other).items())) if _is_size(other) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        return polynomial((a + b, f * g) for a, f in self.terms.items() for b, g in terms_of(other).items())

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return index_atom("quotient", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return index_atom("quotient", other, self)

    def __mod__(self, other: Size) -> Size:
        return index_atom("remainder", self, other)

    def __rmod__(self, other: Size) -> Size:
        return index_atom("remainder", other, self)


_ATOMS: dict[str, Callable[..., int]] = {
    "quotient": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "least": min,
    "most": max,
    "clamp": lambda a, low, high: max(min(a, high), low),
}


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Index) else {(): size} if size else {}


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for atoms, factor in terms:
        ordered = tuple(sorted(atoms, key=lambda atom: atom.key))
        total[ordered] = total.get(ordered, 0) + factor
    total = {atoms: factor for atoms, factor in total.items() if factor}
    return Index(total) if set(total) - {()} else total.get((), 0)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size` over a divisor of one term, if that divides each of its terms."""
    if size == divisor:
        return 1 if divisor != 0 else None
    if len(terms_of(divisor)) != 1:
        return None
    ((by_atoms, by_factor),) = terms_of(divisor).items()
    terms = []
    for atoms, factor in terms_of(size).items():
        if factor % by_factor or any(atoms.count(atom) < by_atoms.count(atom) for atom in by_atoms):
            return None
        left = list(atoms)
        for atom in by_atoms:
            left.remove(atom)
        terms.append((tuple(left), factor // by_factor))
    return polynomial(terms)


def index_atom(op: str, *args: Size) -> Size:
    if all(isinstance(arg, int) for arg in args):
        return _ATOMS[op](*args)
    if op in ("quotient", "remainder") and (whole := exact_quotient(*args)) is not None:
        return whole if op == "quotient" else 0
    if op in ("least", "most") and isinstance(difference := args[0] - args[1], int):
        return args[(difference > 0) == (op == "least")]
    return Index({(Expr(op, "int64", *args),): 1})


def variable(name: str) -> Size:
    return Index({(Expr("var", "int64", name),): 1})


def symbol(name: str) -> Size:
    """A run-time size or stride. Kernels run only where each is at least 1."""
    return Index({(Expr("sym", "int64", name),): 1})


def checked(value: Expr, bound: Size) -> Size:
    """An integer value as an index. The call fails unless it is from 0 to under `bound`."""
    return Index({(Expr("checked", "int64", cast(value, "int64"), bound),): 1})


def below(a: Size, b: Size) -> Expr:
    """Whether one index is less than another."""
    difference = a - b
    return const(difference < 0, "bool") if isinstance(difference, int) else Expr("negative", "bool", difference)


def const(value: Any, dtype: str) -> Expr:
    """A number, as its dtype holds it. A float is kept as text, which JSON can hold whatever it is."""
    if dtype in (*HALVES, CODES):
        return cast(const(value, "float32"), dtype)
    if dtype in REALS:
        value = float(value)
        if dtype == "float32":
            value = struct.unpack("f", struct.pack("f", value))[0] if abs(value) < 3.4028235e38 else value * math.inf
        return Expr("const", dtype, repr(value))
    if dtype == "bool":
        return Expr("const", dtype, int(bool(value)))
    low, high = integer_range(dtype)
    return Expr("const", dtype, (int(value) - low) % (high - low + 1) + low)


def wide(dtype: str) -> str:
    """The dtype that sums and chains of steps are computed in."""
    return "float32" if dtype in (*HALVES, CODES) else dtype


def integer_range(dtype: str) -> tuple[int, int]:
    bits = 1 if dtype == "bool" else int(dtype.partition("int")[2])
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if dtype.startswith("int") else (0, (1 << bits) - 1)


def cast(value: Any, dtype: str) -> Expr:
    """A value, a number or an index, in `dtype`."""
    if isinstance(value, Index):
        value = Expr("index", "int64", value)
    if not isinstance(value, Expr):
        return const(value, dtype)
    if (
        value.dtype != dtype
        and value.op == "const"
        and dtype not in HALVES
        and (dtype in REALS or value.dtype not in REALS)
    ):
        return const(value.number, dtype)
    result: Expr = value
    return result if result.dtype == dtype else Expr("cast", dtype, result)


def apply(op: str, *operands: Any) -> Expr:
    """One of `OPERATIONS`, on values of one dtype. Numbers and indices take it on. Halves are computed
    in float32 and rounded."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    count, allowed = OPERATIONS.get(op, (-1, ()))
    if len(operands) != count or len(dtypes) != 1 or (dtype := next(iter(dtypes))) not in allowed:
        raise InputError(f"there is no operation {op} on {len(operands)} operands of {' and '.join(sorted(dtypes))}")
    result = Expr(
        op, "bool" if op in COMPARISONS else wide(dtype), *(cast(operand, wide(dtype)) for operand in operands)
    )
    return result if op in COMPARISONS else cast(result, dtype)


def shifted(value: Expr, count: Expr, left: bool) -> Expr:
    """An integer, shifted. A count outside its width shifts every bit out."""
    bits = int(value.dtype.partition("int")[2])
    result = value
    for step in (1 << power for power in range(bits.bit_length() - 1)):
        moved = result * (1 << step) if left else apply("floordiv", result, 1 << step)
        wanted = const(count.number & step, "bool") if count.op == "const" else cast(count & step, "bool")
        result = select(wanted, moved, result)
    gone = cast(0, value.dtype) if left else -cast(value < 0, value.dtype)
    if count.op == "const":
        return result if 0 <= count.number < bits else gone
    return select((count < 0) | (count >= bits), gone, result)


def select(condition: Expr, if_true: Any, if_false: Any) -> Expr:
    """Both sides are computed."""
    dtype = if_true.dtype if isinstance(if_true, Expr) else if_false.dtype
    a, b, condition = cast(if_true, dtype), cast(if_false, dtype), cast(condition, "bool")
    return (a if condition.number else b) if condition.op == "const" else Expr("select", dtype, condition, a, b)


def can_divide_by_zero(node: Expr) -> bool:
    dividing = node.op in ("floordiv", "truncdiv", "fmod") and node.dtype in INTEGERS
    return dividing and not (node.right.op == "const" and node.right.number != 0)


def variables_of(item: Any) -> set[str]:
    if isinstance(item, Expr | Index):
        return set(item.variables)
    return set().union(*map(variables_of, item)) if isinstance(item, tuple) else set()


def nodes(item: Any, into_tensors: bool = False) -> Iterator[Expr]:
    """Every node under `item` once, operands first."""
    seen: set[str] = set()
    pending: list[tuple[Any, bool]] = [(item, False)]
    while pending:
        item, ready = pending.pop()
        if ready:
            yield item
        elif isinstance(item, Expr) and item.key not in seen:
            seen.add(item.key)
            pending += [(item, True), (item.args if into_tensors or item.op not in TENSORS else (), False)]
        elif isinstance(item, Index | tuple | list):
            pending += [(part, False) for part in reversed(item.terms if isinstance(item, Index) else item)]


def rewrite(item: Any, rule: Callable[[Expr], Any], top_down: Mapping[Expr, Any] | None = None) -> Any:
    """`item` with `rule` applied to each node, operands first. Tensors stay as they are. The rule gives
    a `Size` or the node itself for an atom of an index. `top_down` replaces nodes outright."""
    done: dict[Expr, Any] = dict(top_down or {})

    def mapped(part: Any) -> Any:
        if isinstance(part, Index):
            terms = (math.prod((_as_size(done[atom]) for atom in atoms), start=f) for atoms, f in part.terms.items())
            return polynomial(term for size in terms for term in terms_of(size).items())
        return done[part] if isinstance(part, Expr) else tuple(map(mapped, part)) if isinstance(part, tuple) else part

    for node in nodes(item):
        if node.op in TENSORS:
            done[node] = node
        elif node not in done:
            args = mapped(node.args)
            done[node] = _applied(rule, node if args == node.args else _rebuilt(node, args))
    return mapped(item)


def substitute(item: Any, values: Mapping[str, Size]) -> Any:
    """Replace variables and symbols by name, all at once."""
    return rewrite(item, lambda node: values.get(node.name, node) if node.op in ("var", "sym") else node)


def _rebuilt(node: Expr, args: tuple[Any, ...]) -> Any:
    if node.op in _ATOMS:
        size = index_atom(node.op, *args)
        fresh = Expr(node.op, "int64", *args)
        return fresh if size == _as_size(fresh) else size
    if node.op == "negative":
        return below(args[0], 0)
    if node.op == "index":
        return cast(args[0], "int64")
    if node.op == "select":
        return select(*args)
    logical = node.op in ("and", "or", "not") and node.dtype == "bool"
    if known := [bool(arg.number) for arg in args if logical and arg.op == "const"]:
        if node.op == "not":
            return const(not known[0], "bool")
        decides, others = node.op == "or", [arg for arg in args if arg.op != "const"]
        return const(decides, "bool") if decides in known else (others or args)[0]
    return Expr(node.op, node.dtype, *args)


def _applied(rule: Callable[[Expr], Any], item: Any) -> Any:
    return rule(item) if isinstance(item, Expr) else item


def _as_size(item: Any) -> Size:
    return Index({(item,): 1}) if isinstance(item, Expr) else item


def _is_size(item: object) -> bool:
    return isinstance(item, int | Index)


def _key(item: Any) -> str:
    if isinstance(item, tuple):
        return f"({','.join(map(_key, item))})"
    return item.key if isinstance(item, Expr | Index) else repr(item)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
