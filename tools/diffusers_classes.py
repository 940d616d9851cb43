"""The model classes of diffusers, for make_class_tables.py."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import diffusers
from diffusers.models.activations import ACT2CLS

import class_choices
import class_probes
import formulas
from class_layout import Layout
from class_probes import Run, Values


@functools.cache
def names() -> list[str]:
    found = (name for name in dir(diffusers.models) if name[0].isupper())
    classes = {name: getattr(diffusers.models, name) for name in found}
    return [name for name, cls in classes.items() if isinstance(cls, type) and issubclass(cls, diffusers.ConfigMixin)]


class Subject:
    def __init__(self, cls: Any) -> None:
        parameters = inspect.signature(cls.__init__).parameters.values()
        self.cls = cls
        self.defaults = {it.name: it.default for it in parameters if it.default is not it.empty}
        self.idle: set[Any] = set()

    def build(self, values: Values) -> Any:
        formulas.log.reads.update(((class_probes.LIBRARY, key), None) for key in values)
        return self.cls(**{key: formulas.traced(value, ("key", key)) for key, value in values.items()})

    def describe(self, model: Any) -> tuple[dict[str, Any], Any]:
        return {}, None

    def seeds(self) -> Iterator[list[Values]]:
        """Many defaults have one block, or none of the parts that published models have."""
        lists = {key: it for key, it in self.defaults.items() if isinstance(it, list | tuple) and it}
        for key in (key for key in lists if re.search("channels$|dim_mult", key) and type(lists[key][0]) is int):
            # Some lists have an item for each gap between blocks.
            alike, wider = ([it for it in lists if len(lists[key]) - len(lists[it]) in gaps] for gaps in ([0], [0, 1]))
            for factors in [(2,), (1, 2), (2, 4, 4), (2, 1, 3)]:
                grown = {it: type(value)([*value, *value[-1:] * len(factors)]) for it, value in lists.items()}
                grown[key] = type(lists[key])([*lists[key], *(lists[key][-1] * it for it in factors)])
                per_block = [it for it in alike if re.search("block|layers", it)]
                yield [{it: grown[it] for it in (key, *keys)} for keys in (alike, per_block, wider)]
        for key in (key for key in lists if key.endswith("block_types")):
            yield [{it: value[::-1] for it, value in lists.items() if it.endswith("block_types")}]
            yield [{key: lists[key][-1:] * len(lists[key])}]

    def text_keys(self, runs: list[Run]) -> list[str]:
        parameters = inspect.signature(self.cls.__init__).parameters
        may_be_text = (key for key, it in self.defaults.items() if it is None and "str" in str(parameters[key]))
        # No activation of these has a tensor.
        is_text = (key for key, it in self.defaults.items() if class_choices.is_text(it) and it not in list(ACT2CLS))
        return [*is_text, *may_be_text]

    def manual(self, key: str) -> str:
        return self.cls.__doc__ or ""

    def companions(self) -> Iterator[Values]:
        open_sizes = {key: 16 for key, it in self.defaults.items() if it is None and key.endswith("_dim")}
        of_its_own = {key: 16 for key in open_sizes if re.search("addition|projection", key)}
        yield {}
        yield from filter(None, (of_its_own, open_sizes))

    def keeps(self, key: str, value: object) -> bool:
        return True


def add_rows(name: str, tables: dict[str, dict[str, Any]]) -> None:
    cls = getattr(diffusers.models, name)
    class_probes.trace_builtins("diffusers.models.")
    try:
        subject = Subject(cls)
        choices = class_choices.Choices(subject, runs := class_probes.explore(subject))
        layout = Layout(runs + choices.more_runs(), tables["modules"])
    except Exception as error:  # noqa: BLE001 (the class needs arguments, or a library that is not installed)
        tables["untraced"][name] = repr(error)[:120]
        return
    row = {
        "tensors": choices.tensors(layout),
        "choices": choices.known(),
        "unread": sorted(getattr(cls, "_keys_to_ignore_on_load_unexpected", None) or ()),
        "conversions": [["", "diffusers"]],
    }
    tables["classes"][f"diffusers.{name}"] = {key: value for key, value in row.items() if value}
