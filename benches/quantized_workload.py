"""For quantized.py: `write FOLDER LIBGGML` makes its files, and `baseline MODEL GGUF` is the script that it times.

The model is a Llama of half a billion weights. Its rows repeat, so that few have to be quantised.
"""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))
from ggml import Array, Ggml

WIDTH, INNER, LAYERS, VOCABULARY, HEADS, KV_HEADS = 2048, 8192, 6, 65536, 32, 8
HEAD_ROWS, DISTINCT_ROWS = WIDTH // HEADS, 512
LAYER = {
    "self_attn.q_proj": ("attn_q", WIDTH, WIDTH),
    "self_attn.k_proj": ("attn_k", KV_HEADS * HEAD_ROWS, WIDTH),
    "self_attn.v_proj": ("attn_v", KV_HEADS * HEAD_ROWS, WIDTH),
    "self_attn.o_proj": ("attn_output", WIDTH, WIDTH),
    "mlp.gate_proj": ("ffn_gate", INNER, WIDTH),
    "mlp.up_proj": ("ffn_up", INNER, WIDTH),
    "mlp.down_proj": ("ffn_down", WIDTH, INNER),
}
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "tie_word_embeddings": True,
}


def matrices() -> Iterator[tuple[str, str, int, int]]:
    """Each one's name in the source and in GGUF, and its shape."""
    yield "model.embed_tokens.weight", "token_embd.weight", VOCABULARY, WIDTH
    for layer in range(LAYERS):
        for module, (short, rows, columns) in LAYER.items():
            yield f"model.layers.{layer}.{module}.weight", f"blk.{layer}.{short}.weight", rows, columns


def in_gguf_order(name: str, rows: Array) -> Array:
    is_rotary = ".attn_q." in name or ".attn_k." in name
    return rows.reshape(-1, 2, HEAD_ROWS // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape) if is_rotary else rows


def widened(bf16: Array) -> Array:
    return (bf16.astype(np.uint32) << 16).view(np.float32)


def type_in(mix: str, name: str) -> str:
    """Q4_K_M keeps the tied embedding, and half of two kinds of matrix, in Q6_K."""
    is_finer = name == "token_embd.weight" or (("attn_v" in name or "ffn_down" in name) and name[4] in "024")
    return mix if mix == "Q8_0" else "Q6_K" if is_finer else "Q4_K"


def write(folder: Path, library: Ggml) -> None:
    import torch
    from safetensors.torch import save_file

    distinct = {columns: (torch.randn(DISTINCT_ROWS, columns) * 0.02).bfloat16() for columns in (WIDTH, INNER)}
    (folder / "quantized").mkdir(parents=True, exist_ok=True)
    (folder / "quantized/config.json").write_text(json.dumps(CONFIG))
    state = {name: distinct[columns].repeat(rows // DISTINCT_ROWS, 1) for name, _, rows, columns in matrices()}
    save_file(state, folder / "quantized/model.safetensors")
    for mix in ("Q8_0", "Q4_K_M"):
        writer = gguf.GGUFWriter(folder / f"quantized-{mix}.gguf", "llama")
        writer.add_embedding_length(WIDTH)
        writer.add_head_count(HEADS)
        writer.add_head_count_kv(KV_HEADS)
        kinds = {(type_in(mix, name), columns) for _, name, _, columns in matrices()}
        packed = {(kind, columns): library.quantize(kind, distinct[columns].float().numpy()) for kind, columns in kinds}
        for _, name, rows, columns in matrices():
            kind = type_in(mix, name)
            stored = in_gguf_order(name, np.tile(packed[kind, columns], (rows // DISTINCT_ROWS, 1)))
            writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def baseline(model: Path, export: Path) -> None:
    """Maps both files, and gives each tensor's largest error and its signal-to-noise ratio. It judges no block."""
    file = np.memmap(model / "model.safetensors", mode="r")
    (length,) = struct.unpack("<Q", bytes(file[:8]))
    header, sources = json.loads(bytes(file[8 : 8 + length])), {name: source for source, name, *_ in matrices()}
    for tensor in gguf.GGUFReader(export).tensors:
        described = header[sources[tensor.name]]
        start, end = (8 + length + offset for offset in described["data_offsets"])
        source = widened(in_gguf_order(tensor.name, file[start:end].view(np.uint16).reshape(described["shape"])))
        error = gguf.dequantize(tensor.data, tensor.tensor_type) - source
        print(tensor.name, np.abs(error).max(), 20 * np.log10(np.linalg.norm(source) / np.linalg.norm(error)))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder, library]:
            write(Path(folder), Ggml(Path(library)))
        case ["baseline", model, export]:
            baseline(Path(model), Path(export))
        case _:
            sys.exit(__doc__)
