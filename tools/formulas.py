"""Formulas over a config's keys, and values that remember the formula by which they were worked out."""

import builtins
import contextlib
import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

#: `("key", path)`, `("index", depth)`, `("const", value)`, or an operator and its operands.
Formula = tuple[Any, ...]
#: A file and a line of the library.
Site = tuple[str, int]

UNKNOWN: Formula = ("?",)
#: A search for primes would otherwise build a formula of every step, and test it against every divisor.
MOST_TERMS, MOST_TESTS_AT_A_SITE = 200, 100
#: A longer loop fills a table of positions, and builds no modules.
LONGEST_LOOP = 700
OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": lambda base, exponent: base**exponent if abs(exponent) < 64 else None,
    "max": max,
    "min": min,
    "int": int,
    "ceil": math.ceil,
    "len": len,
    "at": operator.getitem,
    "in": lambda item, items: item in items,
    "==": operator.eq,
    "<": operator.lt,
    "not": operator.not_,
    "bool": bool,
}


def evaluate(formula: Formula, values: Mapping[str, Any], indexes: Sequence[int]) -> Any:
    """Raises where the formula has no value for this config."""
    match formula:
        case ("key", path):
            return values.get(path)
        case ("index", depth):
            return indexes[depth]
        case ("const", value):
            return value
    return OPERATORS[formula[0]](*(evaluate(operand, values, indexes) for operand in formula[1:]))


def value_of(formula: Formula, values: Mapping[str, Any], indexes: Sequence[int]) -> Any:
    with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError):
        return evaluate(formula, values, indexes)
    return None


def leaves(formula: Formula, kind: str) -> Iterator[Any]:
    if formula[0] == kind:
        yield formula[1]
    elif formula[0] not in ("key", "index", "const"):
        for operand in formula[1:]:
            yield from leaves(operand, kind)


def postfix(formula: Formula) -> str:
    """As the tables hold it: operands before their operator, with spaces between."""
    match formula:
        case ("key", path):
            return f"${path}"
        case ("index", depth):
            return f"#{depth}"
        case ("const", str(text)):
            return "?" if " " in text else f"'{text}"
        case ("const", None | bool() as value):
            return {None: "null", True: "true", False: "false"}[value]
        case ("const", number):
            return repr(number) if isinstance(number, int | float) and math.isfinite(number) else "?"
    return " ".join([*map(postfix, formula[1:]), formula[0]])


@dataclass
class Log:
    """What one constructor did with its config."""

    reads: dict[tuple[Site, str], None] = field(default_factory=dict)
    tests: dict[Formula, Site] = field(default_factory=dict)
    tests_at: Counter[Site] = field(default_factory=Counter)
    counts: dict[Formula, None] = field(default_factory=dict)
    loops: list[tuple[int, int]] = field(default_factory=list)


log = Log()


def restart() -> Log:
    global log
    log = Log()
    return log


def site() -> Site:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def formula_of(value: Any) -> Formula:
    return value.formula if isinstance(value, Traced) else ("const", value if _is_scalar(value) else math.nan)


def plain(value: Any) -> Any:
    return value.plain if isinstance(value, Traced) else value


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def traced(value: Any, formula: Formula) -> Any:
    """Booleans and None cannot be subclassed, so they stay as they are."""
    if isinstance(value, dict) and formula[0] == "key":
        return {key: traced(member, ("key", f"{formula[1]}.{key}")) for key, member in value.items()}
    kind = _KINDS.get(type(value))
    if kind is None:
        return value
    result = kind(value)
    result.plain, result.formula = value, formula
    return result


def _test(outcome: Any, *formula: Any) -> Any:
    if formula not in log.tests and log.tests_at[place := site()] < MOST_TESTS_AT_A_SITE:
        log.tests[formula] = place
        log.tests_at[place] += 1
    return outcome


def _counting(count: Formula, length: int) -> Iterator[Any]:
    """The indexes of one loop. Iterators that `zip` advances together share a depth."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    loops, loop = log.loops, (id(frame), frame.f_lasti)
    log.counts[count] = None
    if is_new := loop not in loops:
        loops.append(loop)
    depth = loops.index(loop)
    try:
        for index in range(length):
            yield traced(index, ("index", depth))
    finally:
        if is_new:
            loops.remove(loop)


class Traced:
    plain: Any
    formula: Formula

    def __deepcopy__(self, _memo: object) -> "Traced":
        return self

    def __hash__(self) -> int:
        return hash(self.plain)

    def __eq__(self, other: object) -> Any:
        return _test(self.plain == plain(other), "==", self.formula, formula_of(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> Any:
        return _test(bool(self.plain), "bool", self.formula)


class Number(Traced):
    def __lt__(self, other: Any) -> Any:
        return _test(self.plain < plain(other), "<", self.formula, formula_of(other))

    def __gt__(self, other: Any) -> Any:
        return _test(plain(other) < self.plain, "<", formula_of(other), self.formula)

    def __le__(self, other: Any) -> Any:
        return not self > other if _is_scalar(other) else NotImplemented

    def __ge__(self, other: Any) -> Any:
        return not self < other if _is_scalar(other) else NotImplemented

    def __ceil__(self) -> Any:
        return _apply("ceil", self)


def _apply(name: str, *operands: Any) -> Any:
    formula = name, *map(formula_of, operands)
    return traced(OPERATORS[name](*map(plain, operands)), formula if _terms(formula) <= MOST_TERMS else UNKNOWN)


def _terms(formula: Formula) -> int:
    return 1 if formula[0] in ("key", "index", "const") else 1 + sum(map(_terms, formula[1:]))


def _arithmetic(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return _apply(name, other, self) if is_reflected else _apply(name, self, other)

    return method


_METHODS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
for _method, _name in _METHODS.items():
    setattr(Number, f"__{_method}__", _arithmetic(_name, False))
    setattr(Number, f"__r{_method}__", _arithmetic(_name, True))


class Items(Traced):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return type(self.plain)(self[at] for at in range(len(self.plain))[index])
        return _apply("at", self, index)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in _counting(("len", self.formula), len(self.plain)))

    def __contains__(self, item: Any) -> Any:
        return _test(plain(item) in self.plain, "in", formula_of(item), self.formula)


_BASES = {int: Number, float: Number, str: Traced, list: Items, tuple: Items}
_KINDS: dict[type, Any] = {kind: type(kind.__name__, (base, kind), {}) for kind, base in _BASES.items()}


class _Range:
    def __init__(self, stop: Any) -> None:
        self.stop = stop

    def __iter__(self) -> Iterator[Any]:
        return _counting(self.stop.formula, self.stop.plain)

    def __len__(self) -> int:
        return len(range(self.stop))

    def __getitem__(self, index: Any) -> Any:
        return range(self.stop)[index]


def _range(*bounds: Any) -> Any:
    is_traced = len(bounds) == 1 and isinstance(bounds[0], Traced) and bounds[0].plain <= LONGEST_LOOP
    return _Range(bounds[0]) if is_traced else range(*bounds)


def _enumerate(items: Iterable[Any], start: int = 0) -> Iterable[tuple[int, Any]]:
    if isinstance(items, Items) and start == 0:
        return ((index, items[index]) for index in _Range(_apply("len", items)))
    return enumerate(items, start)


def _keeping_formulas(name: str, count: int) -> Callable[..., Any]:
    def call(*operands: Any, **options: Any) -> Any:
        if len(operands) == count and not options and any(isinstance(it, Traced) for it in operands):
            return _apply(name, *operands)
        return getattr(builtins, name)(*operands, **options)

    return call


class _IntType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)

    def __call__(cls, *operands: Any) -> Any:
        return _keeping_formulas("int", 1)(*operands)


#: Put into a module's globals, these keep the formulas that Python's own would lose.
BUILTINS = {"range": _range, "enumerate": _enumerate, "int": _IntType("int", (), {})} | {
    name: _keeping_formulas(name, count) for name, count in {"len": 1, "max": 2, "min": 2}.items()
}
