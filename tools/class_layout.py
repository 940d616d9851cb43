"""From the runs of one class to its tree of modules, with a formula for each count, size and condition.

What the runs do not settle is `?`, which the reader takes as "may be either".
"""

import base64
import functools
import hashlib
import json
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from class_probes import FEW, Leaf, Run
from formulas import UNKNOWN, Formula, leaves, postfix, value_of

#: A larger constant in a size is likely a setting whose formula was lost.
LARGEST_CONSTANT = 16
MOST_KEYS_IN_A_CONDITION = 3
MOST_RIVAL_CONDITIONS = 4
LONGEST_FIXED_LIST = 8


class Instance(NamedTuple):
    """One module or tensor in one run."""

    run: Run
    indexes: tuple[int, ...]
    path: str
    content: Any

    def value(self, formula: Formula) -> Any:
        return value_of(formula, self.run.values, self.indexes)

    def member(self, name: str, *index: int) -> "Instance":
        path = f"{self.path}.{name}".lstrip(".")
        return Instance(self.run, self.indexes + index, path, self.content.get(name, Tree()))


class Tree(dict[str, Any]):
    @classmethod
    def of(cls, run: Run) -> "Tree":
        root = cls()
        for name, member in run.members.items():
            *path, last = name.split(".")
            tree = root
            for segment in path:
                tree = tree.setdefault(segment, cls())
            tree[last] = member
        return root


class Layout:
    def __init__(self, runs: list[Run], modules: dict[str, Any]) -> None:
        """`modules` is the table to add to. A module is named by its content, so that classes share it."""
        self.runs, self.modules = runs, modules
        self.counts = list(dict.fromkeys(count for run in runs for count in run.log.counts))
        self.tests = list(dict.fromkeys(test for run in runs for test in run.log.tests))
        for run in runs:
            for key, value in run.values.items():
                if (value is None or isinstance(value, bool)) and value != runs[0].values.get(key):
                    self.tests += [("bool", ("key", key)), ("==", ("key", key), ("const", value))]
                elif value is not None and runs[0].values.get(key) is None:
                    self.tests += [("bool", ("key", key)), ("==", ("key", key), ("const", None))]
        self.tests += [it for test in self.tests if (it := _of_each_item(test))]
        self.tests = [test for test in dict.fromkeys(self.tests) if _is_general(test)]
        self.outcomes: dict[tuple[int, tuple[int, ...]], tuple[int, int]] = {}

    def roots(self) -> list[Instance]:
        return [Instance(run, (), "", Tree.of(run)) for run in self.runs]

    def entry(self, instances: list[Instance]) -> Any:
        contents = [it.content for it in instances]
        if all(isinstance(it, Leaf) for it in contents):
            return self._shape(instances)
        if not all(isinstance(it, Tree) for it in contents):
            return contents[0] if all(it == contents[0] for it in contents) else "?"
        if all(it.path in it.run.lengths for it in instances) and (count := self._count(instances)):
            items = [it.member(str(at), at) for it in instances for at in range(it.run.lengths[it.path])]
            return {"count": postfix(count), "each": self.entry(items)}
        members = {}
        for name in dict.fromkeys(name for it in contents for name in it):
            having, lacking = ([it for it in instances if (name in it.content) == has] for has in (True, False))
            entry = self.entry([it.member(name) for it in having])
            members[name] = {"when": postfix(self.condition(having, lacking)), "is": entry} if lacking else entry
        key = base64.b32encode(hashlib.sha256(json.dumps(members).encode()).digest())[:7].decode().lower()
        assert self.modules.setdefault(key, members) == members
        return key

    def _count(self, lists: list[Instance]) -> Formula | None:
        """None for a fixed sequence of unlike modules."""
        lengths = [it.run.lengths[it.path] for it in lists]
        shifted = [(sign, count, ("const", 1)) for sign in "-+" for count in self.counts]
        if len(set(lengths)) > 1:
            for count in (*self.counts, *shifted):
                if all(it.value(count) == length for it, length in zip(lists, lengths, strict=True)):
                    return count
        items = [it.content.get(str(at), {}) for it in lists for at in range(it.run.lengths[it.path])]
        kinds = {frozenset(it if isinstance(it, dict) else ()) for it in items}
        # The first or the last of a list of blocks often has a part more.
        are_alike = len(kinds) == 1 or bool(kinds and frozenset.intersection(*kinds) - {"weight", "bias"})
        is_numbered = all(name.isdigit() for it in lists for name in it.content)
        # Another setting may choose the kind of all of a list's items.
        is_uniform = all(
            len({frozenset(item) for item in it.content.values() if isinstance(item, dict)}) <= 1 for it in lists
        )
        grows = len(set(lengths)) > 1 and (max(lengths) > FEW or is_uniform)
        return UNKNOWN if is_numbered and (are_alike or grows or max(lengths) > LONGEST_FIXED_LIST) else None

    def _shape(self, tensors: list[Instance]) -> Any:
        if len({len(it.content.shape) for it in tensors}) > 1:
            return "?"
        return [postfix(self._size(tensors, axis)) for axis in range(len(tensors[0].content.shape))]

    def _size(self, tensors: list[Instance], axis: int) -> Formula:
        by_formula: dict[Formula, list[Instance]] = defaultdict(list)
        for it in tensors:
            by_formula[it.content.formulas[axis]].append(it)
        size = UNKNOWN
        for formula, having in list(by_formula.items())[:MOST_RIVAL_CONDITIONS]:
            wrong = [it for it in tensors if it.value(formula) != it.content.shape[axis]]
            is_trusted = all(abs(it) <= LARGEST_CONSTANT for it in leaves(formula, "const") if type(it) is int)
            if not is_trusted or any(it.content.formulas[axis] == formula for it in wrong):
                continue
            if (
                _names_one_item(formula)
                and self._is_in_growing_list(having[0])
                and not _is_seen_to_be_shared(formula, having)
            ):
                continue
            if len(by_formula) == 1:
                return formula
            others = [it for it in tensors if it.content.formulas[axis] != formula]
            # A size that is handed from layer to layer has another formula in each, and no rule here.
            if _names_one_item(formula) and {id(it.run) for it in having} & {id(it.run) for it in others}:
                continue
            if (condition := self.condition(having, others)) != UNKNOWN:
                size = ("if", condition, formula, size)
        return size

    def _is_in_growing_list(self, tensor: Instance) -> bool:
        outermost = re.split(r"\.\d+\b", tensor.path)[0]
        return bool(tensor.indexes) and len({run.lengths.get(outermost) or None for run in self.runs} - {None}) > 1

    def _outcomes(self, instance: Instance) -> tuple[int, int]:
        """A bit for each test that fails there, and one for each that holds."""
        if (place := (id(instance.run), instance.indexes)) not in self.outcomes:
            values = [instance.value(test) for test in self.tests]
            fail, hold = (sum(1 << bit for bit, it in enumerate(values) if it is outcome) for outcome in (False, True))
            self.outcomes[place] = fail, hold
        return self.outcomes[place]

    def condition(self, having: list[Instance], lacking: list[Instance]) -> Formula:
        """Tests that all hold for `having`, and of which one fails for each of `lacking`."""
        excluded: dict[Formula, frozenset[int]] = {}
        always = [functools.reduce(operator.and_, masks) for masks in zip(*map(self._outcomes, having), strict=True)]
        others = Counter(map(self._outcomes, lacking))
        counts = list(others.values())
        for bit, test in enumerate(self.tests):
            for outcome in (it for it in (False, True) if always[it] >> bit & 1):
                failing = frozenset(at for at, masks in enumerate(others) if masks[not outcome] >> bit & 1)
                excluded[test if outcome else ("not", test)] = failing
        left, chosen = frozenset(range(len(others))), []
        while left:
            sets = dict.fromkeys(it & left for it in excluded.values())
            best = max(sets, key=lambda it: sum(counts[at] for at in it), default=frozenset())
            if not best:
                return UNKNOWN
            # Tests that the runs cannot tell apart must agree, or there is no answer.
            rivals = [test for test, failing in excluded.items() if failing & left == best]
            chosen.append(_joined("agree", _without_synonyms(rivals)[:MOST_RIVAL_CONDITIONS]))
            left -= best
        # Enough tests would fit any runs by chance.
        reasons = {(frozenset(leaves(test, "key")), "#" in postfix(test)) for test in chosen}
        is_simple = len(reasons) <= MOST_KEYS_IN_A_CONDITION and sum(of_index for _, of_index in reasons) <= 1
        return _joined("and", chosen) if is_simple else UNKNOWN


def _names_one_item(formula: Formula) -> bool:
    return re.search(r"(?<![#\d])\d+ at", postfix(formula)) is not None


def _is_seen_to_be_shared(formula: Formula, tensors: list[Instance]) -> bool:
    """Whether some run has the formula in several modules of a list, though the items that it picks from differ."""
    places = defaultdict(set)
    for it in tensors:
        lists = (it.run.values.get(key) for key in leaves(formula, "key"))
        if any(isinstance(items, list | tuple) and any(item != items[0] for item in items) for items in lists):
            places[id(it.run)].add(it.indexes[0])
    return any(len(indexes) > 1 for indexes in places.values())


def _of_each_item(test: Formula) -> Formula | None:
    """A loop whose index is not traced tests a list's words one at a time."""
    match test:
        case ("==", ("at", ("key", _) as items, ("const", int())), ("const", str()) as word):
            return "==", ("at", items, ("index", 0)), word
    return None


def _is_general(test: Formula) -> bool:
    """A test of one item against the item of a loop was made for one index alone."""
    return "?" not in postfix(test) and not (_names_one_item(test) and "#" in postfix(test))


def _without_synonyms(tests: list[Formula]) -> list[Formula]:
    """Of a flag, "is not false" and "is true" say the same."""
    flags = {test[-1] for test in map(_affirmed, tests) if test[0] == "bool"}
    is_flag_test = [
        test[0] == "==" and test[1] in flags and type(test[2][-1]) is bool for test in map(_affirmed, tests)
    ]
    return [test for test, is_synonym in zip(tests, is_flag_test, strict=True) if not is_synonym]


def _affirmed(test: Formula) -> Formula:
    inner: Formula = test[1] if test[0] == "not" else test
    return inner


def _joined(by: str, operands: Iterable[Formula]) -> Formula:
    first, *rest = operands
    return (by, first, _joined(by, rest)) if rest else first
