"""For packed.py: `write FOLDER LAYERS` makes its files, and `baseline SOURCE EXPORT` is the script that it times.

The model is a Llama whose eight layers hold 487 million weights, in 4 bits and groups of 128. Its layers are equal, so
that few matrices have to be quantised.
"""

import functools
import json
import sys
from pathlib import Path

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

WIDTH, INNER, KV_WIDTH, VOCABULARY, GROUP = 2048, 8192, 512, 32, 128
SCHEME = preset_name_to_scheme("W4A16", ["Linear"])
LAYER = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KV_WIDTH, WIDTH),
    "self_attn.v_proj": (KV_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}
SETTINGS = {
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized",
        "config_groups": {"group_0": SCHEME.model_dump(mode="json")},
        "ignore": ["lm_head"],
    },
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "checkpoint_format": "gptq_v2"},
}


@functools.cache
def layouts(rows: int, columns: int) -> dict[str, dict[str, Tensor]]:
    """One matrix's tensors in each folder. GPTQ's words are those of compressed-tensors, transposed."""
    weight = (torch.randn(rows, columns) * 0.02).bfloat16()
    scales = weight.abs().unflatten(1, (-1, GROUP)).amax(2) / 7.5
    packed = PackedQuantizationCompressor.compress({"weight": weight, "weight_scale": scales}, SCHEME)
    zeros = torch.full((columns // GROUP, rows // 2), 0x88, dtype=torch.uint8).view(torch.int32)
    gptq = {"qweight": packed["weight_packed"].T, "scales": scales.T.half(), "qzeros": zeros}
    gptq["g_idx"] = torch.arange(columns, dtype=torch.int32) // GROUP
    return {"source": {"weight": weight}, "compressed-tensors": packed, "gptq": gptq}


def write(folder: Path, layers: int) -> None:
    torch.manual_seed(0)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
    }
    norm = torch.ones(WIDTH).bfloat16()
    floats = {"model.embed_tokens.weight": torch.randn(VOCABULARY, WIDTH).bfloat16(), "model.norm.weight": norm}
    for name in ("source", *SETTINGS):
        state = dict(floats)
        for layer in (f"model.layers.{at}" for at in range(layers)):
            state |= {f"{layer}.{kind}_layernorm.weight": norm for kind in ("input", "post_attention")}
            for module, shape in LAYER.items():
                state |= {f"{layer}.{module}.{key}": value for key, value in layouts(*shape)[name].items()}
        (folder / name).mkdir(parents=True, exist_ok=True)
        state = {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}
        save_file(state, folder / name / "model.safetensors", {"format": "pt"})
        own = {"quantization_config": SETTINGS[name]} if name in SETTINGS else {}
        (folder / name / "config.json").write_text(json.dumps(config | own))


def baseline(source: Path, export: Path) -> None:
    """The library's own dequantisation, one tensor at a time, and each tensor's relative error."""
    with safe_open(source / "model.safetensors", "pt") as ours, safe_open(export / "model.safetensors", "pt") as theirs:
        for name in (name for name in list(ours.keys()) if name.endswith("_proj.weight")):
            parts = {f"weight_{key}": theirs.get_tensor(f"{name}_{key}") for key in ("packed", "scale", "shape")}
            expected = ours.get_tensor(name).float()
            error = PackedQuantizationCompressor.decompress(parts, SCHEME)["weight"] - expected
            if error.norm() > 0.2 * expected.norm():
                sys.exit(f"{name} differs")


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        baseline(Path(sys.argv[2]), Path(sys.argv[3]))
