"""Records the settings that a config of transformers has and its model never reads, among those that a graph shows."""

import importlib.util
import json
import re
from collections.abc import Iterator
from pathlib import Path

TABLE = Path(__file__).resolve().parents[1] / "crates/samemodel-core/src/judge/graph/unread_settings.tsv"
SHOWN = re.compile(r"^ +(\w*(?:eps|epsilon|_act|activation|activation_function|act_fn)): ", re.MULTILINE)


def rows(models: Path) -> Iterator[tuple[str, list[str]]]:
    for path in models.glob("*/configuration_*.py"):
        code = "".join(it.read_text() for it in path.parent.glob("modeling_*.py"))
        for config in path.read_text().split("\nclass ")[1:]:
            model_type = re.search(r'model_type = "(.+)"', config)
            # A key in quotes is read under an alias.
            unread = {key for key in SHOWN.findall(config) if key not in code and f'"{key}"' not in config}
            if model_type and code and unread:
                yield model_type[1], sorted(unread)


if __name__ == "__main__":
    package = importlib.util.find_spec("transformers")
    assert package is not None and package.origin is not None
    found = dict(rows(Path(package.origin).parent / "models"))
    TABLE.write_text("".join(f"{name}\t{json.dumps(found[name])}\n" for name in sorted(found)))
