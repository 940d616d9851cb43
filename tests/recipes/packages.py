"""The settings that ship beside the weights."""

from pathlib import Path

from kit import (
    PASSES,
    as_saved_on_windows,
    case,
    save_st,
    step,
    weights,
    without,
    write_json,
)
from loader_kit import SMALLEST, decoder, twin


@case
def config_drift():
    """A changed or dropped setting fails; bookkeeping, key order and a moved rope_theta do not. A BOM breaks it."""
    state = decoder(**SMALLEST).state_dict()
    base = SMALLEST | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    base |= {"rope_theta": 500000.0, "rms_norm_eps": 1e-5, "transformers_version": "4.44.0"}
    configs = {
        "old": base,
        "drift": base | {"rope_theta": 10000.0},
        "cosmetic": dict(reversed(base.items()))
        | {"transformers_version": "4.57.0", "_name_or_path": "x", "rope_theta": 500000},
        "dropped": without(base, "rope_theta"),
        "moved-drift": without(base, "rope_theta")
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}},
        "moved": without(base, "rope_theta") | {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
    }
    for folder, config in configs.items():
        save_st(state, f"{folder}/model.safetensors")
        write_json(f"{folder}/config.json", config)
    path = Path("cosmetic/config.json")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    as_saved_on_windows(twin("cosmetic", "marked") / "config.json")
    for folder in ("drift", "dropped", "moved-drift"):
        yield step(f"compare old {folder}", 1, "different", says=["rope_theta"])
    yield step("compare old drift --ignore-setting rope_theta", 0, PASSES)
    yield step("compare old cosmetic", 0, PASSES)
    yield step("compare old moved", 0, PASSES)
    yield step("compare old marked", 1, "broken", says=["byte order mark"])
    yield step("compare marked old", 0, PASSES)


@case
def tokenizer_drift():
    """Two tokens changed ids."""
    state = weights()
    for folder, vocab in {"old": {"a": 0, "b": 1, "c": 2}, "new": {"a": 0, "b": 2, "c": 1}}.items():
        save_st(state, f"{folder}/model.safetensors")
        write_json(
            f"{folder}/tokenizer.json",
            {"version": "1.0", "added_tokens": [], "model": {"type": "BPE", "vocab": vocab, "merges": []}},
        )
    yield step("compare old new", 1, "different", says=["tokenizer"])
