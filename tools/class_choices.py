"""Finds the words, such as the name of a block or a norm, by which a config chooses among modules."""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import formulas
from class_layout import Layout
from class_probes import Run, Subject, Values, attempt

#: No constructor knows this word, so it meets every test of its key.
NO_CHOICE = "none-of-them"
MOST_BASES = 60
MIXES_FOR_A_WORD, MOST_MIXES, CHANGES_IN_A_MIX = 8, 400, 7


class Choices:
    def __init__(self, subject: Subject, runs: list[Run]) -> None:
        self.subject, self.runs = subject, runs
        #: The keys that so far take any word.
        self.open = subject.text_keys(runs)
        self.closed: set[str] = set()
        #: By key, each word that was tested for, and whether the class could be built with it.
        self.words: dict[str, dict[str, bool]] = {key: {} for key in self.open}
        #: The keys for which some word gave other tensors.
        self.telling: set[str] = set()
        self.found: list[tuple[str, Run]] = []
        bases = _distinct([runs[0], *runs[2:]])
        for base in itertools.islice(bases, MOST_BASES):
            for key, word in list(self._tested(base, list(self.open))):
                if (run := self._try(base, key, word)) and run.outline != base.outline:
                    self.telling.add(key)
                    bases.insert(1 + next(at for at, it in enumerate(bases) if it is base), run)

    def _tested(self, base: Run, keys: list[str]) -> Iterator[tuple[str, str]]:
        """The words that the constructor compares with these keys, which are halved until it accepts them."""
        if not keys:
            return
        unknown = base.values | {key: _filled(base.values.get(key), NO_CHOICE) for key in keys}
        run = attempt(self.subject, unknown)
        if run is None and len(keys) > 1:
            yield from self._tested(base, keys[: len(keys) // 2])
            yield from self._tested(base, keys[len(keys) // 2 :])
            return
        tests = list((run.log if run else formulas.log).tests)
        for more in self.subject.companions() if run is None else ():
            # Without a size that goes with it, a word may be refused before it is tested.
            tests += (found.log if (found := attempt(self.subject, unknown | more)) else formulas.log).tests
        for key in keys:
            of_key = (test for test in tests if key in formulas.leaves(test, "key"))
            named = (it for test in of_key for it in formulas.leaves(test, "const"))
            # A word that is looked up in a table meets no test.
            documented = _documented(self.subject.manual(key), key.rpartition(".")[2]) if run is None else []
            words = [it for it in dict.fromkeys([*named, *documented]) if isinstance(it, str) and it != NO_CHOICE]
            yield from ((key, word) for word in [*words, *[NO_CHOICE] * bool(run and words)])
        if run is None:
            self.open.remove(keys[0])
            self.closed.add(keys[0])

    def _try(self, base: Run, key: str, word: str) -> Run | None:
        if self.words[key].get(word):
            return None
        change = {key: _filled(base.values.get(key), word)}
        built = (attempt(self.subject, base.values | more | change) for more in self.subject.companions())
        run = next(filter(None, built), None)
        self.words[key][word] = run is not None
        self.found += [(key, run)] if run else []
        return run

    def more_runs(self) -> list[Run]:
        """A run for each word that matters, and seeded mixes, since words act together with other settings."""
        chosen = [run for key, run in self.found if key in self.telling]
        small, rng, mixes = self.runs[0].values, random.Random(0), []
        changes = [
            {key: it for key, it in run.values.items() if it != small.get(key)} for run in chosen + self.runs[2:]
        ]
        for _ in range(min(MIXES_FOR_A_WORD * len(chosen), MOST_MIXES)):
            values = dict(small)
            for change in [
                *rng.choices(changes, k=rng.randrange(CHANGES_IN_A_MIX)),
                rng.choice(changes[: len(chosen)]),
            ]:
                values |= change
            for key in sorted(self.telling):
                if isinstance(items := values.get(key), list | tuple) and rng.random() < 0.5:
                    values[key] = type(items)(rng.choice([it, rng.choice(self._built(key))]) for it in items)
            mixes.append(attempt(self.subject, values))
        runs = chosen + [it for it in mixes if it and self._is_sensible(it)]
        seen = {name for run in self.runs + chosen for name in _kinds(run)}
        for run in runs:
            if not seen >= (kinds := _kinds(run)):
                seen |= kinds
                near = (attempt(self.subject, run.values | it) for it in self._neighbours(run))
                runs += (it for it in near if it and self._is_sensible(it))
        return runs

    def _is_sensible(self, run: Run) -> bool:
        """Changes that are mixed may leave a list of blocks empty, or lists that go together of unequal lengths."""
        small, lengths = self.runs[0], defaultdict(set)
        for key, items in small.values.items():
            if isinstance(items, list | tuple) and isinstance(mixed := run.values.get(key), list | tuple):
                lengths[len(items)].add(len(mixed))
        is_emptied = any(length == 0 < small.lengths.get(name, 0) for name, length in run.lengths.items())
        return not is_emptied and all(len(it) == 1 for it in lengths.values())

    def tensors(self, layout: Layout) -> Any:
        """The root's entry. Unusual blocks leave much of it open, so configs without them get one of their own."""
        lists = {key for key in self.telling if isinstance(self.runs[0].values.get(key), list | tuple)}
        usual = {key: sorted({it for run in self.runs[:2] for it in run.values[key]}) for key in sorted(lists)}
        has_usual = [all(set(run.values[key] or ()) <= set(usual[key]) for key in usual) for run in layout.runs]
        entry = layout.entry(layout.roots())
        if all(has_usual):
            return entry
        narrow = Layout(list(itertools.compress(layout.runs, has_usual)), layout.modules)
        return {"words": usual, "usual": narrow.entry(narrow.roots()), "other": entry}

    def _neighbours(self, run: Run) -> Iterator[Values]:
        """Single changes to a mix that has tensors of its own, to tell which of its settings those need."""
        small = self.runs[0].values
        for key, value in run.values.items():
            if value != small.get(key):
                yield {key: small.get(key)}
            if key in self.telling and isinstance(value, str):
                yield from ({key: word} for word in self._built(key) if word != value)

    def _built(self, key: str) -> list[str]:
        values = [run.values.get(key) for run in self.runs]
        items = [item for it in values for item in (it if isinstance(it, list | tuple) else [it])]
        built = [word for word, is_built in self.words[key].items() if is_built]
        return sorted({it for it in (*items, *built) if isinstance(it, str)} - {NO_CHOICE})

    def known(self) -> Values:
        """The words that the runs describe, for each key where another word may give other tensors."""
        unsure = self.closed | {key for key, words in self.words.items() if not all(words.values())}
        return {key: self._built(key) for key in sorted(unsure)}


def is_text(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(it, str) for it in items)


def _documented(manual: str, key: str) -> list[str]:
    paragraph = re.search(rf"(?ms)^ *{key} \(.*?(?=^ *\w+ \(|\Z)", manual)
    words = re.findall(r"[`\"']([A-Za-z][\w-]+)[`\"']", paragraph[0]) if paragraph else []
    return words + ["full_attention", "sliding_attention"] * (key == "layer_types")


def _kinds(run: Run) -> set[str]:
    return {re.sub(r"\.\d+", "", name) for name in run.members}


def _filled(like: Any, word: str) -> Any:
    return type(like)([word] * len(like)) if isinstance(like, list | tuple) else word


def _distinct(runs: list[Run]) -> list[Run]:
    kept: list[Run] = []
    for run in runs:
        kept += [run] * all(run.members.keys() != it.members.keys() for it in kept)
    return kept
