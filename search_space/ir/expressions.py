"""The expressions of a tensor program. They are immutable, and equal when their structure is.

A value is an `Expr`. An index or an extent is a `Size`: an int, or an `Index`, which is a polynomial
over loop variables, run-time sizes and a few other atoms. A tensor is an `Expr` too (see tensors.py).
"""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, Generic, TypeAlias, TypeVar

from tilewright.errors import InputError

# What the passes walk and rewrite: an expression, a size, or nested tuples of them.
Tree = TypeVar("Tree")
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
# The values to which a kernel sets its failure flag.
BAD_INDEX, ZERO_DIVISOR = 1, 2
# For each operation, the number of its operands and the dtypes that they may have.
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
    """A descriptor that reads one argument of a node, by the name that `FIELDS` gives it."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name, self._positions = name, {op: names.index(name) for op, names in FIELDS.items() if name in names}

    def __get__(self, node: Expr, _: type) -> _Type:
        try:
            return node.args[self._positions[node.op]]  # type: ignore[no-any-return]
        except KeyError:
            raise AttributeError(f"a {node.op} node has no {self._name}") from None


def _operator(op: str, swapped: bool = False) -> Callable[[Expr, Expr | Index | float], Expr]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


class Expr:
    """A node of the IR.

    Attributes:
        op: The kind of node, which is a key of `FIELDS`.
        args: The node's arguments, for code that treats them all alike. Other code reads them by name.
        key: A digest of the node's structure.
        variables: The loop variables that the node depends on. A tensor has none, since it binds its own.
    """

    __slots__ = ("args", "dtype", "key", "op", "variables")

    name, kind, buffer = (_Field[str]() for _ in range(3))
    strides, over = (_Field["tuple[Size, ...]"]() for _ in range(2))
    condition, if_true, if_false, body, tensor, q, k, v, scale = (_Field["Expr"]() for _ in range(9))
    # These hold a value or a size, by the kind of node.
    value, left, right, low, high, bound, offset, number, slot, bias, causal = (_Field[Any]() for _ in range(11))

    def __init__(self, op: str, dtype: str, *args: Any) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        named = op in ("var", "sym")
        self.key: str = f"{op}:{args[0]}" if named else _digest(f"{op}:{dtype}:{_key(args)}")
        self.variables: frozenset[str]
        if op == "var":
            self.variables = frozenset(args)
        else:
            self.variables = frozenset() if op in TENSORS else frozenset(variables_of(args))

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
    def shape(self) -> tuple[Size, ...]:
        """The extents of a tensor."""
        if self.op not in TENSORS:
            raise AttributeError(f"a {self.op} node has no shape")
        extents: tuple[Size, ...] = self.args[0]
        return extents

    @property
    def indices(self) -> tuple[Size, ...]:
        """The indices at which a load reads its tensor."""
        return self.args[1:]

    def __getitem__(self, indices: Size | Sequence[Size]) -> Expr:
        """Return an element of a tensor. An index outside the tensor reads the nearest element."""
        listed = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        if self.op not in TENSORS or len(listed) != len(self.shape):
            raise InputError(f"{self!r} cannot be read at {len(listed)} indices")
        if not all(isinstance(index, int | Index) for index in listed):
            raise InputError("an index must be an integer expression of the axes; make a value one with checked")
        return Expr("load", self.dtype, self, *listed)


Monomial = tuple[Expr, ...]


class Index:
    """A polynomial with integer factors, whose atoms are loop variables, run-time sizes, quotients and the like.

    Arithmetic gives a plain int wherever the result is constant.
    """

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
        parts = []
        for atoms, factor in reversed(self.terms.items()):
            shown = atoms if atoms and factor == 1 else (factor, *atoms)
            parts.append("*".join(map(str, shown)))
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


# An extent or an index. Most code handles both kinds with the same arithmetic.
Size: TypeAlias = int | Index
# A function that gives a typical value for a size, by which a pass chooses among plans.
SizeEstimate = Callable[[Size], int]

_ATOMS: dict[str, Callable[..., int]] = {
    "quotient": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "least": min,
    "most": max,
    "clamp": lambda a, low, high: max(min(a, high), low),
}


def fixed(size: Size) -> int:
    """Return a size that is known to depend on no variable or symbol, as an int."""
    if isinstance(size, Index):
        raise TypeError(f"the size {size} is not fixed")
    return size


def terms_of(size: Size) -> Mapping[Monomial, int]:
    """Return the factor of each monomial in a size. The constant term has the empty monomial."""
    if isinstance(size, Index):
        return size.terms
    return {(): size} if size else {}


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """Return the sum of the terms, as an int if it is constant."""
    total: dict[Monomial, int] = {}
    for atoms, factor in terms:
        ordered = tuple(sorted(atoms, key=lambda atom: atom.key))
        total[ordered] = total.get(ordered, 0) + factor
    total = {atoms: factor for atoms, factor in total.items() if factor}
    return Index(total) if set(total) - {()} else total.get((), 0)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """Return `size` / `divisor` if the divisor has one term and divides each term of `size`, and else None."""
    if size == divisor:
        return 1 if divisor != 0 else None
    if len(terms_of(divisor)) != 1:
        return None
    ((divisor_atoms, divisor_factor),) = terms_of(divisor).items()
    terms = []
    for atoms, factor in terms_of(size).items():
        if factor % divisor_factor or any(atoms.count(atom) < divisor_atoms.count(atom) for atom in divisor_atoms):
            return None
        remaining = list(atoms)
        for atom in divisor_atoms:
            remaining.remove(atom)
        terms.append((tuple(remaining), factor // divisor_factor))
    return polynomial(terms)


def index_atom(op: str, *args: Size) -> Size:
    """Return a quotient, remainder, least, most or clamp of sizes, folded where the result is plain."""
    if all(isinstance(arg, int) for arg in args):
        return _ATOMS[op](*args)
    if op in ("quotient", "remainder") and (whole := exact_quotient(*args)) is not None:
        return whole if op == "quotient" else 0
    if op in ("least", "most") and isinstance(difference := args[0] - args[1], int):
        smaller, larger = (args[1], args[0]) if difference > 0 else args
        return smaller if op == "least" else larger
    return Index({(Expr(op, "int64", *args),): 1})


def variable(name: str) -> Size:
    """Return the loop variable of this name."""
    return Index({(Expr("var", "int64", name),): 1})


def symbol(name: str) -> Size:
    """Return a run-time size or stride. Kernels run only where each is at least 1."""
    return Index({(Expr("sym", "int64", name),): 1})


def checked(value: Expr, bound: Size) -> Size:
    """Turn an integer value into an index. The kernel's call fails unless 0 ≤ value < bound."""
    return Index({(Expr("checked", "int64", cast(value, "int64"), bound),): 1})


def below(a: Size, b: Size) -> Expr:
    """Return the condition that index `a` is less than index `b`."""
    difference = a - b
    return const(difference < 0, "bool") if isinstance(difference, int) else Expr("negative", "bool", difference)


def const(value: float | Fraction | str, dtype: str) -> Expr:
    """Return a constant, rounded or wrapped to its dtype.

    A float is kept as text, so that JSON can hold inf and NaN.
    """
    if dtype in (*HALVES, CODES):
        return cast(const(value, "float32"), dtype)
    if dtype in REALS:
        real = float(value)
        if dtype == "float32":
            real = struct.unpack("f", struct.pack("f", real))[0] if abs(real) < 3.4028235e38 else real * math.inf
        return Expr("const", dtype, repr(real))
    if dtype == "bool":
        return Expr("const", dtype, int(bool(value)))
    low, high = integer_range(dtype)
    return Expr("const", dtype, (int(value) - low) % (high - low + 1) + low)


def compute_dtype(dtype: str) -> str:
    """Return the dtype in which values of `dtype` are computed: float32 for halves and codes, and else `dtype`."""
    return "float32" if dtype in (*HALVES, CODES) else dtype


def integer_range(dtype: str) -> tuple[int, int]:
    """Return the least and the greatest value of an integer dtype or of bool."""
    bits = 1 if dtype == "bool" else int(dtype.partition("int")[2])
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if dtype.startswith("int") else (0, (1 << bits) - 1)


def cast(value: Expr | Index | float, dtype: str) -> Expr:
    """Convert a value, a number or an index to `dtype`."""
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
    return value if value.dtype == dtype else Expr("cast", dtype, value)


def apply(op: str, *operands: Expr | Index | float) -> Expr:
    """Apply one of `OPERATIONS` to values of one dtype, to which numbers and indices are converted.

    Halves are computed in float32 and rounded.
    """
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    count, allowed = OPERATIONS.get(op, (-1, ()))
    if len(operands) != count or len(dtypes) != 1 or (dtype := next(iter(dtypes))) not in allowed:
        raise InputError(f"there is no operation {op} on {len(operands)} operands of {' and '.join(sorted(dtypes))}")
    result = Expr(
        op,
        "bool" if op in COMPARISONS else compute_dtype(dtype),
        *(cast(operand, compute_dtype(dtype)) for operand in operands),
    )
    return result if op in COMPARISONS else cast(result, dtype)


def shifted(value: Expr, count: Expr, left: bool) -> Expr:
    """Shift an integer by `count` bits. A count that is negative or beyond its width shifts every bit out."""
    bits = int(value.dtype.partition("int")[2])
    result = value
    for step in (1 << power for power in range(bits.bit_length() - 1)):
        moved = result * (1 << step) if left else apply("floordiv", result, 1 << step)
        bit_is_set = const(count.number & step, "bool") if count.op == "const" else cast(count & step, "bool")
        result = select(bit_is_set, moved, result)
    emptied = cast(0, value.dtype) if left else -cast(value < 0, value.dtype)
    if count.op == "const":
        return result if 0 <= count.number < bits else emptied
    return select((count < 0) | (count >= bits), emptied, result)


def select(condition: Expr, if_true: Expr | Index | float, if_false: Expr | Index | float) -> Expr:
    """Return `if_true` where the condition holds and else `if_false`. Both sides are computed."""
    dtype = next(side.dtype for side in (if_true, if_false) if isinstance(side, Expr))
    a, b, condition = cast(if_true, dtype), cast(if_false, dtype), cast(condition, "bool")
    return (a if condition.number else b) if condition.op == "const" else Expr("select", dtype, condition, a, b)


def can_divide_by_zero(node: Expr) -> bool:
    """Return whether a node divides integers by anything but a nonzero constant."""
    dividing = node.op in ("floordiv", "truncdiv", "fmod") and node.dtype in INTEGERS
    return dividing and not (node.right.op == "const" and node.right.number != 0)


def variables_of(item: object) -> set[str]:
    """Return the names of the loop variables in an expression, a size or a tuple of them."""
    if isinstance(item, Expr | Index):
        return set(item.variables)
    return set().union(*map(variables_of, item)) if isinstance(item, tuple) else set()


def nodes(item: object, into_tensors: bool = False) -> Iterator[Expr]:
    """Yield every node under `item` once, operands first. A tensor's body is entered only with `into_tensors`."""
    seen: set[str] = set()
    # Each entry is a part still to visit, and whether its operands have been visited already.
    pending: list[tuple[object, bool]] = [(item, False)]
    while pending:
        item, ready = pending.pop()
        if isinstance(item, Expr):
            if ready:
                yield item
            elif item.key not in seen:
                seen.add(item.key)
                pending += [(item, True), (item.args if into_tensors or item.op not in TENSORS else (), False)]
        elif isinstance(item, Index | tuple | list):
            pending += [(part, False) for part in reversed(item.terms if isinstance(item, Index) else item)]


def rewrite(
    item: Tree, rule: Callable[[Expr], Expr | Size], top_down: Mapping[Expr, Expr | Size] | None = None
) -> Tree:
    """Apply `rule` to each node of `item`, operands first, and return the result. Tensors stay as they are.

    Args:
        rule: Returns a node's replacement. For an atom of an index, that is a `Size` or the atom itself.
        top_down: Nodes that are replaced outright, without the rule.
    """
    done = dict(top_down or {})

    def mapped(part: Any) -> Any:
        if isinstance(part, Index):
            terms = (math.prod((_as_size(done[atom]) for atom in atoms), start=f) for atoms, f in part.terms.items())
            return polynomial(term for size in terms for term in terms_of(size).items())
        if isinstance(part, Expr):
            return done[part]
        return tuple(map(mapped, part)) if isinstance(part, tuple) else part

    for node in nodes(item):
        if node.op in TENSORS:
            done[node] = node
        elif node not in done:
            args = mapped(node.args)
            rebuilt = node if args == node.args else _rebuilt(node, args)
            done[node] = rule(rebuilt) if isinstance(rebuilt, Expr) else rebuilt
    result: Tree = mapped(item)
    return result


def substitute(item: Tree, values: Mapping[str, Size]) -> Tree:
    """Replace variables and symbols by name, all at once."""
    return rewrite(item, lambda node: values.get(node.name, node) if node.op in ("var", "sym") else node)


def _rebuilt(node: Expr, args: tuple[Any, ...]) -> Expr | Size:
    """Return `node` with new arguments, folded where those are constant."""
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
        deciding = node.op == "or"  # the value of one operand that settles the result
        others = [arg for arg in args if arg.op != "const"]
        return const(deciding, "bool") if deciding in known else (others or args)[0]
    return Expr(node.op, node.dtype, *args)


def _as_size(item: Expr | Size) -> Size:
    return Index({(item,): 1}) if isinstance(item, Expr) else item


def _is_size(item: object) -> bool:
    return isinstance(item, int | Index)


def _key(item: object) -> str:
    if isinstance(item, tuple):
        return f"({','.join(map(_key, item))})"
    return item.key if isinstance(item, Expr | Index) else repr(item)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
