"""The model classes of transformers, for make_class_tables.py."""

import contextlib
import copy
import functools
import importlib
import math
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, conversion_mapping
from transformers.activations import ACT2CLS
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, model_type_to_module_name

import class_choices
import class_probes
import formulas
from class_layout import Layout
from class_probes import Run, Values

Json = dict[str, Any]

LIBRARY = Path(transformers.__file__).parent
#: Those through which one model builds another.
AUTOS = ["AutoModel", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText", "AutoBackbone"]
#: Only training uses these, and published models lack them.
ONLY_FOR_TRAINING = [r"num_batches_tracked$", r"masked_spec_embed$"]
#: diffusers renames the parts of its first attention blocks.
OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
#: A backbone's config works these out from each other.
BACKBONE_STAGES = "_out_features", "_out_indices"
#: Set on a traced config: its place in the whole, and the keys that the constructor has since overwritten.
PLACE, OVERWRITTEN = "_traced_place", "_traced_overwritten"


def names() -> list[str]:
    return sorted(CONFIG_MAPPING.keys())


def trace_configs() -> None:
    """From now on, a config that has a place gives traced values, and an Auto class marks what it builds."""
    get, put = PreTrainedConfig.__getattribute__, PreTrainedConfig.__setattr__

    def read(config: Any, key: str) -> Any:
        fields = object.__getattribute__(config, "__dict__")
        if key in BACKBONE_STAGES and PLACE in fields:
            return formulas.traced(get(config, key), formulas.UNKNOWN)
        if key[0] == "_" or PLACE not in fields:
            return get(config, key)
        key = type(config).attribute_map.get(key, key)
        if key == "num_labels" and key not in fields:
            return formulas.traced(len(fields["id2label"] or ()), ("len", ("key", fields[PLACE] + "id2label")))
        if key in fields[OVERWRITTEN] or key == "id2label" or (key not in fields and hasattr(type(config), key)):
            return get(config, key)
        code = sys._getframe(1)
        is_of_a_model = "/models/" in code.f_code.co_filename or code.f_code.co_filename.endswith("_layers.py")
        if is_of_a_model and not isinstance(fields.get(key), PreTrainedConfig):
            formulas.log.reads[(code.f_code.co_filename, code.f_lineno), fields[PLACE] + key] = None
        return formulas.traced(get(config, key), ("key", fields[PLACE] + key)) if is_of_a_model else get(config, key)

    def write(config: Any, key: str, value: Any) -> None:
        put(config, key, value)
        if key[0] != "_" and key != "dtype" and PLACE in vars(config):
            vars(config)[OVERWRITTEN] |= {type(config).attribute_map.get(key, key)}

    def built_by_auto(auto: Any, from_config: Any, config: Any, **options: Any) -> Any:
        if options or PLACE not in vars(config) or vars(config)[OVERWRITTEN]:
            return from_config(config, **options)
        # Its own row says what it makes of its config.
        outer, inner = formulas.log, formulas.restart()
        try:
            model = from_config(config)
        finally:
            formulas.log = outer
        outer.counts.update(inner.counts)
        model.built_by = auto.__name__, vars(config)[PLACE], set(model.state_dict())
        return model

    PreTrainedConfig.__getattribute__, PreTrainedConfig.__setattr__ = read, write
    for auto in (getattr(modeling_auto, name) for name in AUTOS):
        auto.from_config = functools.partial(built_by_auto, auto, auto.from_config)


def _configs(config: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    yield place, config
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from _configs(value, f"{place}{key}.")


def _flattened(fields: Json, place: str) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(key, str) and key[0] != "_" and not isinstance(value, PreTrainedConfig):
            yield place + key, value
            if isinstance(value, dict) and not key.startswith("label"):
                yield from _flattened(value, f"{place}{key}.")


class Subject:
    def __init__(self, cls: Any, config: Any, idle: set[Any]) -> None:
        self.cls, self.config, self.idle = cls, config, idle
        self.defaults = {key: it for place, part in _configs(config) for key, it in _flattened(vars(part), place)}
        self.stated = self.defaults
        # A default config may have heads that do not divide its width, which its own class refuses.
        for key in (key for key in self.stated if key.endswith("vision_config.num_attention_heads")):
            heads, width = self.stated[key], self.stated.get(key.replace("num_attention_heads", "hidden_size"))
            if type(heads) is int and type(width) is int and width % heads:
                self.defaults = self.defaults | {key: math.gcd(width, heads)}

    def build(self, values: Values) -> Any:
        config = copy.deepcopy(self.config)
        parts = dict(_configs(config))
        for path, value in values.items():
            place, key = path[: path.rfind(".") + 1], path.rpartition(".")[2]
            if place in parts and (path not in self.stated or value is not self.stated[path]):
                vars(parts[place])[key] = value
            elif value is not self.stated.get(path):
                raise KeyError(f"{path} is inside a plain dict")
        for place, part in parts.items():
            vars(part).update({PLACE: place, OVERWRITTEN: frozenset()})
        # The library reads this one itself.
        formulas.log.reads.update(
            ((class_probes.LIBRARY, key), None) for key in values if key.endswith("tie_word_embeddings")
        )
        return self.cls(config)

    def describe(self, model: Any) -> tuple[Json, Any]:
        inner: Json = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if "built_by" in vars(module) and not name.startswith(tuple(f"{it}." for it in inner)):
                auto, place, tensors = module.built_by
                inner[name] = {"auto": auto, "config": place} if tensors == set(module.state_dict()) else "?"
        below = tuple(f"{name}." for name in inner if inner[name] != "?")
        ties = model.all_tied_weights_keys.items()
        return inner, [tie for tie in ties if not any(all(it.startswith(place) for it in tie) for place in below)]

    def seeds(self) -> Iterator[list[Values]]:
        return iter(())

    def text_keys(self, runs: list[Run]) -> list[str]:
        parts = dict(_configs(self.config))

        def may_choose(path: str) -> bool:
            place, key = path[: path.rfind(".") + 1], path.rpartition(".")[2]
            if place not in parts or key == "model_type" or key.endswith(("dtype", "_config")):
                return False
            if (value := self.defaults.get(path)) is None:
                return re.search(r"\bstr\b", str(type(parts[place]).__annotations__.get(key))) is not None
            # Nearly every class looks up an activation, and nearly none of those has a tensor.
            return class_choices.is_text(value) and value not in list(ACT2CLS)

        return list(filter(may_choose, dict.fromkeys(key for run in runs for _, key in run.log.reads)))

    def manual(self, key: str) -> str:
        return dict(_configs(self.config))[key[: key.rfind(".") + 1]].__doc__ or ""

    def companions(self) -> Iterator[Values]:
        yield {}

    def keeps(self, key: str, value: object) -> bool:
        place, _, key = key.rpartition(".")
        with contextlib.suppress(Exception):  # A config may refuse a value in any way.
            cls = type(dict(_configs(self.config))[place and f"{place}."])
            return vars(cls(**{key: value})).get(key, "absent") is value
        return False


def _ties(layout: Layout, probes: int) -> Iterator[list[str]]:
    """The tied name, the name that it takes its values from, and when. `#` stands for the same number in both.

    Only the first `probes` runs add ties, since each mix of layers would tie other numbers.
    """
    ties: dict[tuple[str, str], set[int]] = {}
    for at, run in enumerate(layout.runs):
        for target, source in run.facts:
            general = [re.sub(r"(?<=\.)\d+(?=\.)", "#", name) for name in (target, source)]
            is_alike = re.findall(r"\.\d+\.", target) == re.findall(r"\.\d+\.", source) and "#" in general[0]
            ties.setdefault((general[0], general[1]) if is_alike else (target, source), set()).add(at)
    roots = layout.roots()
    for (target, source), runs in (tie for tie in ties.items() if min(tie[1]) < probes):
        having, lacking = ([it for at, it in enumerate(roots) if (at in runs) == has] for has in (True, False))
        yield [target, source, formulas.postfix(layout.condition(having, lacking)) if lacking else "true"]


def _conversions(model: Any, inner: Iterable[str]) -> Iterator[list[str]]:
    """The tables of renames that the loader applies, each with the module that it is for."""
    below = tuple(f"{name}." for name in inner)
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and not f"{name}.".startswith(below):
            tables = [it for it in (type(module).__name__, module.config.model_type) if it in _tables()]
            yield from ([name, table] for table in tables[:1])


def _ending(name: str) -> str:
    """The last segment, or two where that says little."""
    return ".".join(name.split(".")[-2 if name.endswith((".weight", ".bias")) else -1 :])


def _class_row(subject: Subject, modules: Json) -> Json:
    class_probes.first_run(subject)
    with torch.device("meta"), class_probes.Shapes():
        model = subject.build(subject.defaults)
    # Only now, since building imports more modules.
    class_probes.trace_builtins("transformers.models.", "transformers.modeling_layers")
    choices = class_choices.Choices(subject, runs := class_probes.explore(subject))
    layout = Layout(runs + choices.more_runs(), modules)
    state = model.state_dict()
    kept = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    kept |= {_ending(name) for name, it in state.items() if getattr(it, "dtype", None) == torch.float32}
    optional = [it for it in ONLY_FOR_TRAINING if any(re.search(it, name) for name in state)]
    inner = [name for name, it in subject.describe(model)[0].items() if it != "?"]
    small = layout.runs[0].values
    pads = [key for key in small if key.endswith("pad_token_id") and key.replace("pad_token_id", "vocab_size") in small]
    return {
        "tensors": layout.entry(layout.roots()),
        "choices": choices.known(),
        "prefix": model.base_model_prefix,
        "ties": list(_ties(layout, len(runs))),
        "conversions": list(_conversions(model, inner)),
        "optional": sorted({*(model._keys_to_ignore_on_load_missing or ()), *optional}),
        "for_training": ["masked_spec_embed"] * any(name.endswith("masked_spec_embed") for name in state),
        "unread": sorted(model._keys_to_ignore_on_load_unexpected or ()),
        "buffers": sorted({_ending(name) for name, _ in model.named_buffers() if name not in state}),
        "own_dtype": sorted(kept),
        "padding": [key for key in pads if not class_probes.attempt(subject, small | {key: 10**9})],
    }


def _keys_read_in(files: Iterable[Path]) -> set[str]:
    pattern = (
        r"""(?:config|cfg|config\(\w*\))\.(?=(\w+))|(?:getattr|hasattr)\(\s*[^,()]+(?:\([^()]*\))?,\s*["'](\w+)["']"""
    )
    found = set()
    for file in files:
        text = re.sub(r'(?s)""".*?"""', "", file.read_text(encoding="utf-8"))
        found |= {direct or named for direct, named in re.findall(pattern, text)}
        if file.name.startswith(("configuration_", "modeling_rope_utils")):
            found |= {quoted or own for quoted, own in re.findall(r"""["'](\w+)["']|self\.(\w+)""", text)}
    return found


@functools.cache
def keys_that_shared_code_reads() -> list[str]:
    files = [*LIBRARY.glob("*.py"), *LIBRARY.glob("integrations/*.py"), *LIBRARY.glob("loss/*.py")]
    files += [*LIBRARY.glob("generation/*.py"), *LIBRARY.glob("models/auto/auto_factory.py")]
    is_of_inference = [not re.search("train|testing|gguf|ggml|executorch|integration_utils", it.name) for it in files]
    return sorted(_keys_read_in(file for file, counts in zip(files, is_of_inference, strict=True) if counts))


def _classes(model_type: str) -> dict[str, Any]:
    config_class, classes = CONFIG_MAPPING[model_type], {}
    for file in sorted(Path(sys.modules[config_class.__module__].__file__ or "").parent.glob("modeling_*.py")):
        module = importlib.import_module(f"{config_class.__module__.rpartition('.')[0]}.{file.stem}")
        for name in getattr(module, "__all__", ()):
            cls: Any = getattr(module, name, None)
            is_model = isinstance(cls, type) and issubclass(cls, PreTrainedModel) and "PreTrainedModel" not in name
            if is_model and cls.config_class is config_class:
                classes[name] = cls
    return classes


def _auto_classes(model_type: str) -> Iterator[tuple[str, str]]:
    for auto in AUTOS:
        if name := getattr(modeling_auto, auto)._model_mapping._model_mapping.get(model_type):
            yield auto, name if isinstance(name, str) else name[0]


def add_rows(model_type: str, tables: dict[str, Json]) -> None:
    folder = LIBRARY / "models" / model_type_to_module_name(model_type)
    reads = _keys_read_in(file for file in folder.glob("*.py") if not file.name.startswith(("modular", "convert")))
    row: Json = {"classes": [], "autos": dict(_auto_classes(model_type))}
    idle: set[Any] = set()
    try:
        config, classes = CONFIG_MAPPING[model_type](), _classes(model_type)
    except Exception as error:  # noqa: BLE001 (the config needs arguments, or a library that is not installed)
        tables["untraced"][model_type], classes = repr(error)[:120], {}
    for name, cls in classes.items():
        row["classes"].append(name)
        try:
            found = _class_row(Subject(cls, config, idle), tables["modules"])
        except Exception as error:  # noqa: BLE001 (the class cannot be built from its default config)
            tables["untraced"][name] = repr(error)[:120]
        else:
            tables["classes"][name] = {key: value for key, value in found.items() if value}
    # A type may be another name for a model that has its own type.
    row["classes"] += [name for name in dict.fromkeys(row["autos"].values()) if name not in row["classes"]]
    row["reads"] = sorted(reads - set(keys_that_shared_code_reads()))
    tables["types"][model_type] = {key: value for key, value in row.items() if value}


@functools.cache
def _tables() -> Json:
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    return dict(conversion_mapping._checkpoint_conversion_mapping_cache)


def _operation(operation: Any) -> Any:
    match type(operation).__name__, vars(operation):
        case "MergeModulelist", {"dim": axis}:
            return {"stack": axis}
        case "Concatenate", {"dim": axis}:
            return {"concatenate": axis}
        case ("Chunk", {"dim": axis, "num_shards_attribute": None}) | ("Split", {"dim": axis}):
            return {"split": axis}
        case "Transpose", {"dim0": one, "dim1": other, "check_dims": if_needed}:
            return {"transpose": {"axes": [one, other], "if_needed": if_needed}}
        case "Interleave", {"dim": axis, "inverse": inverse}:
            return {"interleave": {"axis": axis, "inverse": inverse}}
        case "PermuteForRope", {"subconfig_key": place, "inverse": inverse, "permute_layer_names": only}:
            return {"rotary": {"config": place, "inverse": inverse, "only": only}}
    return "unknown"


def conversions() -> Json:
    def row(transform: Any) -> Json:
        is_known = type(transform).__name__ in (
            "WeightRenaming",
            "GroupWeightRename",
            "PrefixChange",
            "WeightConverter",
        )
        operations = map(_operation, getattr(transform, "operations", ())) if is_known else ["unknown"]
        fields = {"from": transform.compiled_sources.pattern, "to": transform.target_patterns, "ops": list(operations)}
        fields["is_group"] = type(transform).__name__ == "GroupWeightRename"
        return {key: value for key, value in fields.items() if value}

    old = [
        {"from": rf"(?P<g0>(?<=attentions\.\d)\.{old}\.(?=weight$|bias$))", "to": [f".{new}."]}
        for old, new in OLD_ATTENTION.items()
    ]
    return {name: list(map(row, table)) for name, table in _tables().items()} | {"diffusers": old}
