"""Builds a model class on the meta device under many configs, and records the tensors that each one gives it."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

import formulas
from formulas import Formula, Log

Values = dict[str, Any]

#: The place of the keys that are read outside the constructor.
LIBRARY = "", 0
MOST_RUNS = 160
MOST_OPEN_KEYS = 6
#: Each longer list of layers is a new outline, so probes that double its length would never end.
MOST_LAYERS = 256
#: Lists of layers are cut to this length, to keep the runs quick.
FEW = 4
FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand, torch.full}
LISTS = torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ParameterList


@dataclass
class Leaf:
    shape: tuple[int, ...]
    formulas: tuple[Formula, ...]


@dataclass
class Run:
    values: Values
    log: Log
    #: By name, a `Leaf`, or the table's own entry for a model inside this one.
    members: dict[str, Any]
    #: The length of each list of modules, by its name.
    lengths: dict[str, int]
    #: Whatever else the library's own script reads off the model.
    facts: Any = None
    outline: Any = field(init=False)

    def __post_init__(self) -> None:
        self.outline = {name: getattr(it, "formulas", None) for name, it in self.members.items()}, self.facts


class Subject(Protocol):
    """One class of one library."""

    defaults: Values
    #: The probes that changed nothing, which the classes of one config share.
    idle: set[Any]

    def build(self, values: Values) -> torch.nn.Module: ...

    def describe(self, model: Any) -> tuple[dict[str, Any], Any]:
        """The entries for the models inside it, by name, and its `Run.facts`."""

    def seeds(self) -> Iterator[list[Values]]:
        """Changes that one probe cannot reach from the default config. Of each list, the first that builds counts."""

    def text_keys(self, runs: list[Run]) -> list[str]:
        """The keys that may hold a word, or a list of words, by which modules are chosen."""

    def manual(self, key: str) -> str:
        """The documentation in which the key is described."""

    def companions(self) -> Iterator[Values]:
        """The further changes that a word may need, from none on."""

    def keeps(self, key: str, value: object) -> bool:
        """Whether a config that is given this value ends up with it."""


class Shapes(TorchFunctionMode):
    """Notes on each new tensor the formulas of its shape."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__module__", None) == "torch.nn.init" or function.__name__ in ("normal_", "uniform_"):
            return args[0] if args else kwargs["tensor"]
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        if function in FACTORIES and args:
            sizes = args[0] if isinstance(args[0], list | tuple) else args
            vars(result)["formulas"] = tuple(formulas.formula_of(sizes[at]) for at in range(len(sizes)))
        elif like := [it for it in args if hasattr(it, "formulas") and it.shape == result.shape]:
            vars(result)["formulas"] = like[0].formulas
        return result


def keep_formulas_of_parameters() -> None:
    make: Callable[..., Any] = torch.nn.Parameter.__new__

    def new(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        parameter = make(cls, data, requires_grad)
        if hasattr(data, "formulas"):
            parameter.formulas = data.formulas
        return parameter

    torch.nn.Parameter.__new__ = new  # type: ignore[method-assign]


def trace_builtins(*prefixes: str) -> None:
    for name, module in list(sys.modules.items()):
        is_config = ".configuration_" in name
        if name.startswith(prefixes) and type(module) is type(sys) and not is_config and "range" not in vars(module):
            vars(module).update(formulas.BUILTINS)


def run(subject: Subject, values: Values) -> Run:
    log = formulas.restart()
    with torch.device("meta"), Shapes():
        model = subject.build(values)
    formulas.restart()
    members, facts = subject.describe(model)
    for name, module in model.named_modules():
        is_named_by_config = any(isinstance(key, formulas.Traced) for key in module._modules)
        if is_named_by_config and not name.startswith(tuple(f"{it}." for it in members)):
            members[name] = "?"
    inner = tuple(f"{name}." for name in members)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and not name.startswith(inner):
            members[name] = Leaf(tuple(tensor.shape), getattr(tensor, "formulas", (formulas.UNKNOWN,) * tensor.ndim))
    modules = model.named_modules(remove_duplicate=False)
    return Run(values, log, members, {name: len(it) for name, it in modules if isinstance(it, LISTS)}, facts)


def attempt(subject: Subject, values: Values) -> Run | None:
    # A class may refuse a config in any way.
    with contextlib.suppress(Exception):
        return run(subject, values)
    return None


def explore(subject: Subject) -> list[Run]:
    """The default config, and then a change of one key for each place at which the constructor makes a choice."""
    default = first_run(subject)
    # A loop over a slice of a list, or over a list made from it, leaves no trace.
    lists = [key for _, key in default.log.reads if isinstance(subject.defaults.get(key), list | tuple)]
    default.log.counts.update((("len", ("key", key)), None) for key in lists)
    counts = {key for count in default.log.counts for key in formulas.leaves(count, "key")}
    few = {key: _fewer(value) for key, value in subject.defaults.items() if key in counts}
    small = attempt(subject, subject.defaults | few) or default
    runs = [small, default, *filter(None, (attempt(subject, it) for it in _resized(small, counts)))]
    tried: set[Any] = set()
    bases = [small, default]
    for alternatives in subject.seeds():
        built = (attempt(subject, small.values | changes) for changes in alternatives)
        runs.extend(itertools.islice(filter(None, built), 1))
    for base in bases:
        for reason, key, value in _probes(base):
            probe = reason, key, repr(value)
            if probe in tried or probe in subject.idle or len(runs) >= MOST_RUNS:
                continue
            if key in counts and type(value) is int and value > MOST_LAYERS:
                continue
            tried.add(probe)
            is_kept = not (value is None or isinstance(value, bool)) or subject.keeps(key, value)
            found = attempt(subject, base.values | {key: value}) if is_kept else None
            # What the library reads by itself, such as the tie flag, may matter to one class and not to the next.
            if (found is None or found.outline == base.outline) and reason != LIBRARY:
                subject.idle.add(probe)
            if found is not None:
                runs.append(found)
                bases.extend([found] if found.outline != base.outline else [])
    return runs


def first_run(subject: Subject) -> Run:
    """Some default configs leave open a size that the class needs. It is the last such key that was read."""
    for _ in range(MOST_OPEN_KEYS):
        if found := attempt(subject, subject.defaults):
            return found
        # A config from a file has lists, and some classes take nothing else.
        listed = {key: list(it) for key, it in subject.defaults.items() if type(it) is tuple}
        if listed and (found := attempt(subject, subject.defaults | listed)):
            subject.defaults = subject.defaults | listed
            return found
        if not (open_keys := [key for _, key in formulas.log.reads if subject.defaults.get(key, 0) is None]):
            break
        subject.defaults = subject.defaults | {open_keys[-1]: 0 if open_keys[-1].endswith("_id") else 16}
    return run(subject, subject.defaults)


def _fewer(value: Any) -> Any:
    if type(value) is int:
        return min(value, FEW)
    return value


def _resized(base: Run, counts: set[str]) -> Iterator[Values]:
    """Configs that tell a formula from a coincidence."""
    used = {key: base.values.get(key) for _, key in base.log.reads}
    yield base.values | {key: 2 * it for key, it in used.items() if type(it) is int and key not in counts}
    for key in sorted(counts):
        value = base.values.get(key)
        if type(value) is int:
            yield base.values | {key: value - 1 if value > 1 else value + 1}
        elif isinstance(value, list | tuple) and value:
            alike = {key: it for key, it in used.items() if isinstance(it, list | tuple) and len(it) == len(value)}
            yield base.values | {key: it[:-1] for key, it in alike.items()}
            if all(type(it) is int for it in value):
                yield base.values | {key: type(value)(it + at + 1 for at, it in enumerate(value))}


def _probes(base: Run) -> Iterator[tuple[Any, str, Any]]:
    """Each with the choice that it is to turn."""
    for place, key in base.log.reads:
        value = base.values.get(key)
        if isinstance(value, bool):
            yield place, key, not value
        elif value is None:
            yield from ((place, key, it) for it in (16, False))
        elif not key.endswith(("_id", "_eps")):
            yield None, key, None
    for test, place in base.log.tests.items():
        outcomes = _outcomes(test, base.values)
        for key in dict.fromkeys(formulas.leaves(test, "key")):
            others = _other_values(test, base.values.get(key), base.values)
            turning = [it for it in others if _outcomes(test, base.values | {key: it}) not in (outcomes, None)]
            yield from (((place, test), key, value) for value in turning[:1])


def _outcomes(test: Formula, values: Values) -> list[Any] | None:
    outcomes = [formulas.value_of(test, values, [index] * 4) for index in range(FEW)]
    return None if outcomes[0] is None else outcomes


def _other_values(test: Formula, value: Any, values: Values) -> list[Any]:
    operands = [formulas.value_of(operand, values, [0] * 4) for operand in test[1:]]
    if test[0] == "in" and isinstance(value, list | tuple):
        return [[1], [0, 2]]
    item = value[0] if isinstance(value, list | tuple) and value else value
    others = [it for it in operands if type(it) is type(item)]
    if type(item) in (int, float):
        others += [type(item)(it) for it in (item * 2, 2, 1, 0)] + [it + 1 for it in others]
    return [type(value)([it] * len(value)) for it in others] if item is not value else others
