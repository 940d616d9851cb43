"""What happens to a package between its author and its user. Each mutation changes a folder and says what it did.

Whether a mutation did harm is for the loader to say. Those in `HARMLESS` are meant to do none.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from subjects import save_adapter

HARMFUL, HARMLESS = [], []
#: Keys that saving leaves out and some loader reads, each with a value that is not its default.
UNUSUAL = {
    "is_causal": False,
    "is_decoder": True,
    "add_cross_attention": True,
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
    "rope_theta": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "sliding_window": 2,
    "attention_chunk_size": 2,
    "num_kv_shared_layers": 1,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 2,
    "num_labels": 5,
    "n_embd": 4,
    "hidden_size": 4,
    "torch_dtype": "bfloat16",
    "dtype": "float16",
    "tie_word_embeddings": False,
    "transformers_weights": "other.safetensors",
    "attn_implementation": "eager",
    "_attn_implementation": "eager",
    "return_dict": False,
    "output_hidden_states": True,
    "chunk_size_feed_forward": 1,
    "do_sample": True,
    "num_beams": 2,
    "suppress_tokens": list(range(3, 60)),
    "no_repeat_ngram_size": 1,
    "forced_bos_token_id": 5,
    "forced_eos_token_id": 5,
    "add_bos_token": False,
    "add_eos_token": True,
    "add_prefix_space": True,
    "do_lower_case": False,
    "strip_accents": False,
    "padding_side": "left",
    "split_special_tokens": True,
    "clean_up_tokenization_spaces": True,
    "model_max_length": 3,
    "max_seq_length": 3,
    "tokenizer_class": "LlamaTokenizer",
    "pad_token": "the",
    "chat_template": "a",
    "extra_special_tokens": ["cat"],
    "do_center_crop": True,
    "use_rslora": True,
    "lora_alpha": 1,
    "alpha_pattern": {"q_proj": 1},
    "_use_default_values": ["beta_end", "act_fn", "norm_num_groups"],
    "default_prompt_name": "query",
    "truncate_dim": 2,
}


def among(mutations):
    def add(mutation):
        mutations.append(mutation)
        return mutation

    return add


def pick(rng, folder, pattern):
    return rng.choice(sorted(path for path in folder.rglob(pattern) if path.is_file()))


def save(state, path):
    save_file({name: it.clone().contiguous() for name, it in state.items()}, path, {"format": "pt"})


def rewrite(path, change):
    """Changes the tensors of one file, and keeps its index true."""
    before = load_file(path)
    after = change({name: it.clone() for name, it in before.items()})
    path.unlink()
    save(after, path)
    for index in path.parent.glob("*.index.json"):
        content = json.loads(index.read_text())
        others = {name: file for name, file in content["weight_map"].items() if file != path.name}
        index.write_text(json.dumps(content | {"weight_map": others | dict.fromkeys(after, path.name)}))


def whole(rng, folder):
    """The folder and the stem of one set of weights, its files, and its tensors."""
    some = pick(rng, folder, "*.safetensors")
    stem = some.stem.partition("-")[0]
    files = sorted(some.parent.glob(f"{stem}*.safetensors*"))
    state = {name: it.clone() for file in files if file.suffix != ".json" for name, it in load_file(file).items()}
    return some.parent, stem, files, state


def shard(state, place, stem):
    files = {name: f"{stem}-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(state)}
    for file in set(files.values()):
        save({name: it for name, it in state.items() if files[name] == file}, place / file)
    (place / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def pickle_name(stem):
    return "pytorch_model.bin" if stem == "model" else f"{stem}.bin"


def members(value, path=()):
    """Each container with one of its keys. Of a long one, such as a vocabulary, only a few."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys if not path or len(keys) < 12 else keys[::9]:
        yield value, key, (*path, key)
        yield from members(value[key], (*path, key))


def another(rng, value):
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([value + 1, min(value * 2, 4096), value // 2, None])
        case float():
            return rng.choice([value * 2 + 0.1, value / 100, None])
        case str():
            return rng.choice([value + "x", "relu", "left", "float16", "v_prediction", "cls", None])
        case list():
            return rng.choice([value[::-1], value[:-1], None])
        case dict():
            return rng.choice([{}, None])
    return rng.choice([2, True, False, 0.5])


def edit_json(rng, folder, pattern, edit):
    path = pick(rng, folder, pattern)
    content = json.loads(path.read_text())
    done = edit(content)
    path.write_text(json.dumps(content))
    return f"{path.relative_to(folder)}: {done}"


@among(HARMFUL)
def file_lost(rng, folder):
    (path := pick(rng, folder, "*")).unlink()
    return path.relative_to(folder)


@among(HARMFUL)
def file_renamed(rng, folder):
    path = pick(rng, folder, "*")
    name = rng.choice([f"{path.stem}.fp16{path.suffix}", f"{path.name}.bak", f"my_{path.name}", path.name.title()])
    name = rng.choice([name, name, f"weights/{path.name}", "model.safetensors", "pytorch_model.bin"])
    (path.parent / name).parent.mkdir(exist_ok=True)
    path.rename(path.parent / name)
    return f"{path.relative_to(folder)} to {name}"


@among(HARMFUL)
def file_damaged(rng, folder):
    data = (path := pick(rng, folder, "*")).read_bytes()
    how, data = rng.choice([("cut", data[:-9]), ("emptied", b""), ("given a BOM", b"\xef\xbb\xbf" + data)])
    path.write_bytes(data)
    return f"{path.relative_to(folder)} {how}"


@among(HARMFUL)
def stale_weights(rng, folder):
    place, stem, files, state = whole(rng, folder)
    stale = {name: it + 1 for name, it in state.items()}
    writers = {
        "single": lambda it: save(it, place / f"{stem}.safetensors"),
        "shards": lambda it: shard(it, place, stem),
        "pickle": lambda it: torch.save(it, place / pickle_name(stem)),
        "other": lambda it: save(it, place / "other.safetensors"),
    }
    for file in files:
        file.unlink()
    fresh, old = rng.sample(sorted(writers), 2)
    writers[fresh](state)
    writers[old](stale)
    return f"in {place.name}, {fresh} is fresh and {old} stale"


@among(HARMFUL)
def file_added(rng, folder):
    name, content = rng.choice(
        [
            ("special_tokens_map.json", {"pad_token": "the", "eos_token": "a"}),
            ("added_tokens.json", {"cat sat": 50}),
            ("chat_template.json", {"chat_template": "a"}),
            ("generation_config.json", {"num_beams": 2}),
            ("processor_config.json", {"image_processor": {"do_normalize": False, "size": {"height": 8, "width": 8}}}),
            ("sentence_roberta_config.json", {"max_seq_length": 3}),
            ("adapter_config.json", None),
        ]
    )
    if content is None:
        save_adapter(folder)
    else:
        (folder / name).write_text(json.dumps(content))
    return name


@among(HARMFUL)
def names_prefixed(rng, folder):
    prefix = rng.choice(["module.", "_orig_mod.", "model.", "base_model.model.", "transformer.", "bert.", None])
    place, stem, *_ = whole(rng, folder)
    for path in sorted(place.glob(f"{stem}*.safetensors")):
        rewrite(
            path, lambda state: {prefix + name if prefix else name.partition(".")[2]: it for name, it in state.items()}
        )
    return f"in {place.name}, {prefix or 'first segment removed'}"


@among(HARMFUL)
def tensor_changed(rng, folder):
    path = pick(rng, folder, "*.safetensors")
    name = rng.choice(names := sorted(load_file(path)))
    other = rng.choice(names)
    changes = {
        "lost": lambda state: {key: it for key, it in state.items() if key != name},
        "nudged": lambda state: state | {name: state[name] * 1.001},
        "cast": lambda state: state | {name: state[name].bfloat16()},
        "widened": lambda state: {key: it.double() for key, it in state.items()},
        "turned": lambda state: state | {name: state[name].transpose(0, -1)},
        "given an axis": lambda state: state | {name: state[name][None]},
        f"exchanged with {other}": lambda state: state | {name: state[other], other: state[name]},
        "named gamma": lambda state: {
            key.replace(".weight", ".gamma") if key == name else key: it for key, it in state.items()
        },
        "wrapped": lambda state: {
            key.replace(".", "._checkpoint_wrapped_module.", key == name): it for key, it in state.items()
        },
        "shadowed": lambda state: state | {name.partition(".")[2]: state[name] + 1},
        "joined by a head": lambda state: state | {"lm_head.weight": torch.ones(64, 8)},
    }
    rewrite(path, changes[how := rng.choice(sorted(changes))])
    return f"{name} {how}"


@among(HARMFUL)
@among(HARMFUL)
def setting_changed(rng, folder):
    def edit(content):
        holder, key, path = rng.choice(list(members(content)))
        holder[key] = another(rng, holder[key])
        return f"{path} is {holder[key]}"

    return edit_json(rng, folder, "*.json", edit)


@among(HARMFUL)
def setting_lost(rng, folder):
    def edit(content):
        holder, key, path = rng.choice(list(members(content)))
        del holder[key]
        return path

    return edit_json(rng, folder, "*.json", edit)


@among(HARMFUL)
@among(HARMFUL)
def setting_added(rng, folder):
    key = rng.choice(sorted(UNUSUAL))
    return edit_json(rng, folder, "*config*.json", lambda content: content.update({key: UNUSUAL[key]}) or key)


@among(HARMLESS)
def default_left_out(rng, folder):
    """It counts as harmless only if the loader then ends up with the same settings."""

    def edit(content):
        del content[key := rng.choice(sorted(content))]
        return key

    return edit_json(rng, folder, rng.choice(["config.json", "*[enr]_config.json"]), edit)


@among(HARMLESS)
def json_respelled(rng, folder):
    path = pick(rng, folder, "*.json")
    options = rng.choice([{"indent": 4}, {"sort_keys": True}, {"ensure_ascii": False}])
    path.write_text(json.dumps(json.loads(path.read_text()), **options), newline=rng.choice(["\n", "\r\n"]))
    return f"{path.relative_to(folder)} with {options}"


@among(HARMLESS)
def version_changed(rng, folder):
    return edit_json(
        rng, folder, "config.json", lambda content: content.update(_name_or_path="runs/7", transformers_version="5.0.0")
    )


@among(HARMLESS)
def saved_otherwise(rng, folder):
    place, stem, files, state = whole(rng, folder)
    for file in files:
        file.unlink()
    forms = rng.choice([["single"], ["shards"], ["pickle"], ["single", "pickle"], ["single", "shards"]])
    if "single" in forms:
        save(state, place / f"{stem}.safetensors")
    if "shards" in forms:
        shard(state, place, stem)
    if "pickle" in forms:
        torch.save(state, place / pickle_name(stem))
    return f"{place.name} as {forms}"


@among(HARMLESS)
def leftover_added(rng, folder):
    name = rng.choice(
        ["README.md", "LICENSE", ".gitattributes", "train.log", "optimizer.pt", "trainer_state.json", "old"]
    )
    if name == "old":
        shutil.copy(pick(rng, folder, "*.safetensors"), folder / "consolidated.safetensors")
    elif name == "optimizer.pt":
        torch.save({"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": []}, folder / name)
    else:
        (folder / name).write_text("{}")
    return name
