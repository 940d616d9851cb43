"""A Llama with a tokenizer of Llama 3's size, as a Hugging Face folder and as GGUF files."""

import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file, save_file

LAYERS, WIDTH, INNER, HEADS, KEY_HEADS, TOKENS, MERGES = 12, 2048, 8192, 32, 8, 128256, 280147
KEY_WIDTH = WIDTH // HEADS * KEY_HEADS
LAYER = {
    "self_attn.q_proj": ("attn_q", (WIDTH, WIDTH)),
    "self_attn.k_proj": ("attn_k", (KEY_WIDTH, WIDTH)),
    "self_attn.v_proj": ("attn_v", (KEY_WIDTH, WIDTH)),
    "self_attn.o_proj": ("attn_output", (WIDTH, WIDTH)),
    "mlp.gate_proj": ("ffn_gate", (INNER, WIDTH)),
    "mlp.up_proj": ("ffn_up", (INNER, WIDTH)),
    "mlp.down_proj": ("ffn_down", (WIDTH, INNER)),
    "input_layernorm": ("attn_norm", (WIDTH,)),
    "post_attention_layernorm": ("ffn_norm", (WIDTH,)),
}
MODULES = {"model.embed_tokens": ("token_embd", (TOKENS, WIDTH)), "model.norm": ("output_norm", (WIDTH,))} | {
    f"model.layers.{n}.{name}": (f"blk.{n}.{short}", shape)
    for n in range(LAYERS)
    for name, (short, shape) in LAYER.items()
}


def vocabulary() -> tuple[list[str], list[list[str]]]:
    def words() -> Iterator[str]:
        for length in itertools.count(1):
            yield from map("".join, itertools.product(string.ascii_lowercase + "Ġ", repeat=length))

    tokens = list(itertools.islice(words(), TOKENS))
    merges = ([token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token)))
    return tokens, list(itertools.islice(merges, MERGES))


def write_source(folder: Path) -> None:
    folder.mkdir()
    state = {f"{name}.weight": torch.randn(shape).mul_(0.02).bfloat16() for name, (_, shape) in MODULES.items()}
    save_file(state, folder / "llama.safetensors")
    config = {"model_type": "llama", "num_hidden_layers": LAYERS, "hidden_size": WIDTH, "intermediate_size": INNER}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "vocab_size": TOKENS}
    (folder / "config.json").write_text(json.dumps(config))
    tokens, merges = vocabulary()
    model = {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {"pre_tokenizer": by_bytes, "decoder": by_bytes, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, indent=2, ensure_ascii=False))


def write_gguf(path: Path, source: Path, dtype: torch.dtype) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    tokens, merges = vocabulary()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * TOKENS)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    state = load_file(source / "llama.safetensors")
    kind = gguf.GGMLQuantizationType.F16 if dtype == torch.float16 else gguf.GGMLQuantizationType.BF16
    for name, (short, shape) in MODULES.items():
        values = state.pop(f"{name}.weight")
        if short.endswith(("attn_q", "attn_k")):
            values = values.reshape(-1, 2, WIDTH // HEADS // 2, WIDTH).swapaxes(1, 2).reshape(shape)
        if values.dim() == 1:
            writer.add_tensor(f"{short}.weight", values.float().numpy())
        else:
            writer.add_tensor(f"{short}.weight", values.to(dtype).view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
