"""The model classes of diffusers, for make_class_tables.py."""

import functools
import inspect
from typing import Any

import diffusers

import class_probes
import formulas
from class_layout import Layout
from class_probes import Values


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

    def keeps(self, key: str, value: object) -> bool:
        return True


def add_rows(name: str, tables: dict[str, dict[str, Any]]) -> None:
    cls = getattr(diffusers.models, name)
    class_probes.trace_builtins("diffusers.models.")
    try:
        layout = Layout(class_probes.explore(Subject(cls)), tables["modules"])
    except Exception as error:  # noqa: BLE001 (the class needs arguments, or a library that is not installed)
        tables["untraced"][name] = repr(error)[:120]
        return
    row = {
        "tensors": layout.entry(layout.roots()),
        "unread": sorted(getattr(cls, "_keys_to_ignore_on_load_unexpected", None) or ()),
        "conversions": [["", "diffusers"]],
    }
    tables["classes"][f"diffusers.{name}"] = {key: value for key, value in row.items() if value}
