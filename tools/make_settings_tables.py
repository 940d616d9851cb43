"""Records what the installed libraries assume for a key that a file leaves out, and what their tokenizers build.

Each line of a table is a name, a tab and a JSON object, so that a reader parses only the line that it needs. `like`
names a row that gives the rest. One field is changed at a time, to find the defaults that follow from others.
"""

import base64
import contextlib
import dataclasses
import inspect
import itertools
import json
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# A few default configs would otherwise fetch a backbone's config.
os.environ["HF_HUB_OFFLINE"] = "1"

import diffusers
import peft
import sentence_transformers.sentence_transformer.modules as sentence_modules
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
)

TABLES = Path(__file__).resolve().parents[1] / "crates/samemodel-core/data"
Json = dict[str, Any]
# A SentencePiece character map that changes nothing: the length of its trie, and the trie.
CHARSMAP = (1024).to_bytes(4, "little") + bytes(1024)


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
    # Older names of a key, which only the class's own code mentions.
    for old_name in re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', inspect.getsource(cls)):
        with contextlib.suppress(Exception):
            after = cls(**{old_name: 96}).to_dict()
            for key, old in plain(before).items():
                if key != old_name and not isinstance(old, dict) and after.get(key) != old:
                    inputs.setdefault(key, []).append(old_name)
    return copies, {key: names for key, names in inputs.items() if key not in copies}


def takes_any_number(cls: Any, key: str, default: float) -> bool:
    try:
        cls(**{key: float(default) if isinstance(default, int) else round(default)})
    except Exception as error:  # noqa: BLE001 (only a refusal of the type counts)
        return "expected" not in str(error) or "FieldValidation" not in type(error).__name__
    return True


def model_row(model_type: str) -> Json:
    cls = CONFIG_MAPPING[model_type]
    copies, computed = computed_keys(cls)
    defaults = config_defaults(cls())
    defaults.pop("model_type", None)
    return {
        "defaults": defaults,
        "aliases": cls.attribute_map,
        "any_number": [
            key for key, it in defaults.items() if type(it) in (int, float) and takes_any_number(cls, key, it)
        ],
        "copies": copies,
        "computed": computed,
        "class": TOKENIZER_MAPPING_NAMES.get(model_type),
        "overrules_tokenizer": model_type in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    }


def with_placeholders(value: Any, names: dict[Any, str]) -> Any:
    """Special tokens and their ids become `$cls_token` and `$cls_token_id`."""
    match value:
        case {"ids": list(), "tokens": [str(token)]} if token in names:
            return {"id": names[token], "ids": [names[token] + "_id"], "tokens": [names[token]]}
        case [str(token), int()] if token in names:
            return [names[token], names[token] + "_id"]
        case dict():
            return {names.get(key, key): with_placeholders(item, names) for key, item in value.items()}
        case list():
            return [with_placeholders(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def stages_built(cls: Any, options: Json) -> Json:
    arguments = {key: value for key, value in options.items() if key != "charsmap"}
    tokenizer = cls(**arguments, **({"_spm_precompiled_charsmap": CHARSMAP} if options.get("charsmap") else {}))
    built = json.loads(tokenizer.backend_tokenizer.to_str().replace(base64.b64encode(CHARSMAP).decode(), "$charsmap"))
    roles = ("unk_token", "eos_token", "bos_token", "sep_token", "cls_token")
    names = {token: f"${role}" for role in roles if (token := tokenizer.special_tokens_map.get(role))}
    model = {key: value for key, value in built["model"].items() if key not in ("vocab", "merges")}
    if model.get("unk_token"):
        model["unk_token"] = "$unk_token"
    stages = {stage: built[stage] for stage in ("normalizer", "pre_tokenizer", "decoder")}
    return stages | {"post_processor": with_placeholders(built["post_processor"], names), "model": model}


def builds(cls: Any, defaults: Json) -> list[Json]:
    """The stages under every setting of the switches that change them."""
    usual = stages_built(cls, {})

    def changes(key: str) -> bool:
        with contextlib.suppress(Exception):
            return any(stages_built(cls, {key: value}) != usual for value in (False, True))
        return False

    keys = {key for key, value in defaults.items() if value is None or isinstance(value, bool)}
    keys = (keys | {"charsmap", "add_prefix_space"}) - {"add_bos_token", "add_eos_token"}
    switches = [key for key in sorted(keys) if not key.startswith(("_", "vocab", "merges")) and changes(key)]
    choices = [[False, True, *([None] if defaults.get(key, False) is None else [])] for key in switches]
    settings = [dict(zip(switches, values, strict=True)) for values in itertools.product(*choices)]
    return [{"when": options, "stages": stages_built(cls, options)} for options in settings]


def tokenizer_row(name: str) -> Json:
    cls = getattr(transformers, name)
    defaults = signature_defaults(cls) | {"padding_side": cls.padding_side}
    defaults = {key: value for key, value in defaults.items() if not key.startswith(("vocab", "merges"))}
    row = {"defaults": defaults, "class": cls.__name__}
    # A class without a constructor of its own takes tokenizer.json as it stands.
    if cls.__name__ == name and "__init__" in vars(cls):
        with contextlib.suppress(Exception):  # The class builds nothing without a vocabulary file.
            row["builds"] = builds(cls, defaults)
    return row


def preprocessor_row(name: str) -> Json:
    cls = getattr(transformers, name + "Pil", None) or getattr(transformers, name)
    fields = plain(json.loads(cls().to_json_string()))
    return {"defaults": {key: value for key, value in fields.items() if len(str(value)) < 200}}


def diffusers_row(name: str) -> Json:
    cls = getattr(diffusers, name)
    is_configured = isinstance(cls, type) and issubclass(cls, diffusers.ConfigMixin)
    return {"defaults": signature_defaults(cls)} if is_configured else {}


def library_row(name: str) -> Json:
    if name == "config":
        return {"defaults": BASE}
    if name.startswith("sentence_transformers."):
        return {"defaults": signature_defaults(getattr(sentence_modules, name.rpartition(".")[2]))}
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
    write("diffusers", [name for name in dir(diffusers) if name[0].isupper()], diffusers_row)
    stages = [f"sentence_transformers.{name}" for name in sentence_modules.__all__]
    write("libraries", ["config", "generation", "LORA", "IA3", "ADALORA", *stages], library_row)


if __name__ == "__main__":
    main()
