"""Records what the installed transformers, diffusers and peft assume for a key that a file leaves out.

Each line of a table is a name, a tab and a JSON object, so that a reader parses only the line that it needs.
"""

import dataclasses
import inspect
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

# A few default configs would otherwise fetch a backbone's config.
os.environ["HF_HUB_OFFLINE"] = "1"

import diffusers
import peft
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

TABLES = Path(__file__).resolve().parents[1] / "crates/samemodel-core/src/settings/tables"
Json = dict[str, Any]


def plain(fields: Json) -> Json:
    """The fields that strict JSON can hold."""
    kept = {}
    for key, value in fields.items():
        try:
            kept[key] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            continue
    return {key: value for key, value in kept.items() if key not in ("_name_or_path", "transformers_version")}


def without(fields: Json, known: Json) -> Json:
    return {key: value for key, value in fields.items() if key not in known or repr(known[key]) != repr(value)}


def signature_defaults(cls: Any) -> Json:
    parameters = inspect.signature(cls.__init__).parameters.values()
    return plain({each.name: each.default for each in parameters if each.default is not each.empty})


BASE = plain(transformers.PreTrainedConfig().to_dict())


def config_defaults(config: Any) -> Json:
    """A nested config keeps its type and only what departs from that type's own defaults."""
    fields = without(plain(config.to_dict()), BASE)
    for key in fields:
        nested = vars(config).get(key)
        if isinstance(nested, transformers.PreTrainedConfig) and nested.model_type in CONFIG_MAPPING:
            own = config_defaults(type(nested)())
            fields[key] = without(config_defaults(nested), own) | {"model_type": nested.model_type}
    # Hundreds of made-up label names would be most of the table.
    if len(fields.get("id2label") or ()) > 2:
        del fields["id2label"]
    fields.pop("label2id", None)
    return fields


def computed_keys(cls: Any) -> tuple[Json, Json]:
    """Changes one field at a time, to find the keys that copy another and those that are worked out from others."""
    before = cls().to_dict()
    inputs: dict[str, list[str]] = {}
    copies: Json = {}
    for field in dataclasses.fields(cls):
        value = before.get(field.name)
        if not isinstance(value, (int, list)) or field.name in BASE:
            continue
        probe = not value if isinstance(value, bool) else value * 2
        try:
            after = cls(**{field.name: probe}).to_dict()
        except Exception:  # noqa: S112, BLE001 (a config may refuse the probe in any way)
            continue
        for key, old in plain(before).items():
            if key != field.name and not isinstance(old, dict) and after.get(key) != old:
                inputs.setdefault(key, []).append(field.name)
                if old == value and after.get(key) == probe:
                    copies[key] = field.name
    return copies, {key: names for key, names in inputs.items() if key not in copies}


def model_row(model_type: str) -> Json:
    cls = CONFIG_MAPPING[model_type]
    copies, computed = computed_keys(cls)
    defaults = config_defaults(cls())
    defaults.pop("model_type", None)
    return {
        "defaults": defaults,
        "aliases": cls.attribute_map,
        "copies": copies,
        "computed": computed,
        "class": TOKENIZER_MAPPING_NAMES.get(model_type),
    }


def step_types(step: Json | None) -> Iterator[str]:
    if step and step["type"] == "Sequence":
        for inner in next(value for value in step.values() if isinstance(value, list)):
            yield from step_types(inner)
    elif step:
        yield step["type"]


def tokenizer_row(name: str) -> Json:
    cls = getattr(transformers, name)
    defaults = signature_defaults(cls) | {"padding_side": cls.padding_side}
    row = {"defaults": {key: value for key, value in defaults.items() if not key.startswith(("vocab", "merges"))}}
    try:
        built = json.loads(cls().backend_tokenizer.to_str())
    except Exception:  # noqa: BLE001 (the class builds nothing without a vocabulary file)
        return row | {"class": cls.__name__}
    steps = {stage: list(step_types(built[stage])) for stage in ("normalizer", "pre_tokenizer", "decoder")}
    return row | {"class": cls.__name__, "steps": steps}


def preprocessor_row(name: str) -> Json:
    cls = getattr(transformers, name + "Pil", None) or getattr(transformers, name)
    fields = plain(json.loads(cls().to_json_string()))
    return {"defaults": {key: value for key, value in fields.items() if len(str(value)) < 200}}


def diffusers_row(name: str) -> Json:
    cls = getattr(diffusers, name)
    return {"defaults": signature_defaults(cls)} if issubclass(cls, diffusers.ConfigMixin) else {}


def library_row(name: str) -> Json:
    if name == "config":
        return {"defaults": BASE}
    if name == "generation":
        config = transformers.GenerationConfig()
        return {"defaults": plain(config.to_dict() | config._get_default_generation_params())}
    return {"defaults": plain(peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(name)]().to_dict())}


def abridged(defaults: Json, earlier: dict[str, Json]) -> Json:
    """Most models copy another's config, so a row names the nearest earlier one and keeps only what differs."""

    def against(name: str) -> Json:
        lacks = [key for key in earlier[name] if key not in defaults]
        return {"like": name, "lacks": lacks, "defaults": without(defaults, earlier[name])}

    return min([{"defaults": defaults}, *map(against, earlier)], key=lambda row: len(str(row)))


def write(table: str, names: Iterable[str], make_row: Callable[[str], Json]) -> None:
    lines, skipped = [], []
    earlier: dict[str, Json] = {}
    for name in sorted(names):
        try:
            row = make_row(name)
        except Exception:  # noqa: BLE001 (the class needs arguments or a library that is not installed)
            skipped.append(name)
            continue
        if row:
            short = {key: value for key, value in (row | abridged(row["defaults"], earlier)).items() if value}
            earlier[name] = row["defaults"]
            lines.append(f"{name}\t{json.dumps(short, separators=(',', ':'), sort_keys=True)}\n")
    (TABLES / f"{table}.tsv").write_text("".join(lines), encoding="utf-8", newline="\n")
    print(f"{table}: {len(lines)} rows; no defaults for {', '.join(skipped) or 'none'}")


def ending(module: Any, *suffixes: str) -> set[str]:
    return {name for name in dir(module) if name.endswith(suffixes)}


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    write("models", CONFIG_MAPPING.keys(), model_row)
    write("tokenizers", ending(transformers, "Tokenizer"), tokenizer_row)
    write("preprocessors", ending(transformers, "ImageProcessor", "FeatureExtractor"), preprocessor_row)
    write("diffusers", ending(diffusers, "Scheduler", "Model", "KL"), diffusers_row)
    write("libraries", ["config", "generation", "LORA", "IA3", "ADALORA"], library_row)


if __name__ == "__main__":
    main()
