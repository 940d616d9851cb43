"""GGUF files as the gguf package writes them: the container, folders, bad input, and pairing beyond the tables."""

import shutil
import struct
from pathlib import Path

import torch

from gguf_kit import File, Type, finish, gguf, interleaved
from kit import (
    EXTRA,
    MISSING,
    case,
    copy_of,
    differs,
    equivalent,
    identical,
    refused,
    save_st,
    step,
    without,
    write_json,
)

LAYER = {
    "self_attn.q_proj": ("attn_q", (32, 32)),
    "self_attn.k_proj": ("attn_k", (16, 32)),
    "self_attn.v_proj": ("attn_v", (16, 32)),
    "self_attn.o_proj": ("attn_output", (32, 32)),
    "mlp.gate_proj": ("ffn_gate", (4, 32)),
    "mlp.up_proj": ("ffn_up", (4, 32)),
    "mlp.down_proj": ("ffn_down", (32, 4)),
    "input_layernorm": ("attn_norm", (32,)),
    "post_attention_layernorm": ("ffn_norm", (32,)),
}
MODULES = {"model.embed_tokens": ("token_embd", (6, 32)), "model.norm": ("output_norm", (32,))} | {
    f"model.layers.0.{name}": (f"blk.0.{short}", shape) for name, (short, shape) in LAYER.items()
}
Q, K, NORM = (f"blk.0.{name}.weight" for name in ("attn_q", "attn_k", "attn_norm"))


def source(model_type="llama", dtype=torch.bfloat16):
    """Writes a decoder of one layer, and returns its tensors under GGUF's names but as they are stored."""
    state = {f"{name}.weight": (torch.randn(shape) * 0.1).to(dtype) for name, (_, shape) in MODULES.items()}
    save_st(state, "hf/model.safetensors")
    sizes = {"hidden_size": 32, "intermediate_size": 4, "num_hidden_layers": 1, "max_position_embeddings": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    rest = {"vocab_size": 6, "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "tie_word_embeddings": True}
    write_json("hf/config.json", {"model_type": model_type} | sizes | heads | rest)
    return {f"{short}.weight": state[f"{name}.weight"].float().numpy() for name, (short, _) in MODULES.items()}


def rotary(tensors):
    return tensors | {Q: interleaved(tensors[Q], 4), K: interleaved(tensors[K], 2)}


def write(path, tensors, architecture="llama", matrices=Type.BF16, alignment=None, **options):
    Path(path).parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(4)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(6)
    writer.add_tokenizer_model("none")
    for name, values in tensors.items():
        kind = matrices if values.shape[1:] == (32,) else Type.F32
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    finish(writer)


def patched(path, offset, layout, value, original="a.gguf"):
    data = bytearray(Path(original).read_bytes())
    struct.pack_into(layout, data, offset, value)
    Path(path).write_bytes(data)


def after(text, path="a.gguf"):
    """A tensor's name may also occur in the metadata, which comes first."""
    return Path(path).read_bytes().rindex(text.encode()) + len(text)


def small():
    tensors = {"one": torch.randn(2, 32).numpy(), "two": torch.randn(3).numpy()}
    write("a.gguf", tensors, "other", Type.F16)
    return tensors


@case
def containers():
    """Version 2, the other byte order and another alignment hold the same model."""
    tensors = small()
    patched("version-2.gguf", 4, "<I", 2)
    write("big-endian.gguf", tensors, "other", Type.F16, endianess=gguf.GGUFEndian.BIG)
    write("aligned.bin", tensors, "other", Type.F16, alignment=256)
    for path in ("version-2.gguf", "big-endian.gguf", "aligned.bin"):
        yield identical(2, f"compare a.gguf {path} --strict")
    save_st({"one": torch.tensor(tensors["one"]).half(), "two": torch.tensor(tensors["two"])})
    yield step("compare b.safetensors a.gguf", 2, "error", counts={"identical": 2}, codes=["unknown-architecture"])
    yield step("inspect a.gguf", 0, "sound", counts={"tensors": 2, "elements": 67}, prints=[r"f16 \[2, 32\]", "1e-5"])


@case
def bad_input():
    """Each kind of damage gets its own message, and no count is believed."""
    small()
    whole = Path("a.gguf").read_bytes()
    for name, length in {"in-magic": 6, "in-metadata": 150, "in-table": after("two") + 2, "in-data": -30}.items():
        Path(f"{name}.gguf").write_bytes(whole[:length])
        yield step(f"inspect {name}.gguf", 1, "broken", says=["truncated"])
    damage = {
        "tensors": (8, "<Q", 1 << 60, "announces 1152921504606846976 tensors"),
        "keys": (16, "<Q", 1 << 40, "metadata keys"),
        "text": (24, "<Q", (1 << 64) - 1, "bytes of text"),
        "value-type": (after("block_count"), "<I", 99, "unknown value type 99"),
        "rank": (after("one"), "<I", 1 << 31, "dimensions"),
        "shape": (after("one") + 4, "<Q", 1 << 62, "impossible shape"),
        "overlap": (after("two") + 16, "<Q", 0, "two is said to start at byte 0"),
        "repeat": (after("two") - 3, "3s", b"one", "two tensors named one"),
    }
    for name, (offset, layout, value, says) in damage.items():
        patched(f"{name}.gguf", offset, layout, value)
        yield step(f"check {name}.gguf", 1, "broken", says=[says])
    patched("version.gguf", 4, "<I", 1)
    yield step("check version.gguf", 2, "error", says=["version 1"])
    patched("type.gguf", after("one") + 20, "<I", 999)
    yield step("compare a.gguf type.gguf", 2, "error", counts={"unread": 1, "identical": 1}, says=["type 999"])
    nested = struct.pack("<4sIQQQ1sI", b"GGUF", 3, 0, 1, 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 200
    Path("nested.gguf").write_bytes(nested)
    yield refused("check nested.gguf", "nesting")


@case
def folders():
    """A folder's only model is read. Among several, --variant chooses, and a projector is never taken for one."""
    tensors = rotary(source())
    write("one/model.gguf", tensors)
    write("one/mmproj-F16.gguf", {"v.weight": tensors[NORM]}, "clip")
    shutil.copytree("one", "many")
    Path("many/model.gguf").rename("many/model-BF16.gguf")
    write("many/F16/model.gguf", tensors | {NORM: tensors[NORM] * 2})
    yield step("compare hf one", 0, "equivalent", says=["Not read.*mmproj"])
    yield step("check many", 2, "error", says=["several GGUF models: model-BF16.gguf, F16/model.gguf"])
    yield step("compare hf many --variant bf16", 0, "equivalent")
    yield step("compare hf many --variant F16", 1, "different", counts={"different": 1, "missing": 0})
    yield step("check one --variant Q8_0", 2, "error", says=["Q8_0"])
    shutil.copytree("hf", "both")
    shutil.copy("one/model.gguf", "both")
    yield step("compare both both/model.gguf", 0, "equivalent", says=["Not read.*model.gguf"])
    yield step("compare both both/model.gguf --strict", 1, "equivalent", codes=["strict", "skipped-file"])


@case
def steps_left_out():
    """Equal bytes where a step was due are different, under any name and in a quantised type too."""
    tensors = source()
    write("good.gguf", rotary(tensors))
    write("unpermuted.gguf", tensors)
    write("unpermuted-q8.gguf", tensors, matrices=Type.Q8_0)
    names = {f"{short}.weight": f"{name}.weight" for name, (short, _) in MODULES.items()}
    write("unnamed.gguf", {names[name]: values for name, values in tensors.items()})
    yield step("compare hf good.gguf --strict", 0, "equivalent", counts={"compared": 11})
    yield step("compare hf/model.safetensors good.gguf", 0, "equivalent", says=["metadata .* was not compared"])
    for line in ("hf unpermuted.gguf", "unpermuted.gguf hf", "hf unpermuted-q8.gguf --allow-quantized"):
        yield step(f"compare {line}", 1, "different", counts={"different": 2}, says=["`permute` step was left out"])
    yield step("compare hf unnamed.gguf", 1, "broken", counts={"compared": 0})


@case
def casts():
    """A narrower type needs --allow-cast, in either direction and after the offset too."""
    tensors = source("gemma", torch.float32)
    norms = {name: values + 1 for name, values in tensors.items() if "norm" in name}
    write("f32.gguf", tensors | norms, "gemma", Type.F32)
    file = File("f32.gguf")
    file.types = dict.fromkeys(file.types, Type.F16)
    file.save("f16.gguf")
    yield step("compare hf f32.gguf", 0, "equivalent")
    yield step("compare f32.gguf hf", 0, "equivalent")
    yield step("compare hf f16.gguf", 1, "different", counts={"different": 11}, entries={NORM: differs("rounded")})
    yield step("compare hf f16.gguf --allow-cast", 0, "close", counts={"close": 11})
    yield step("compare f32.gguf f16.gguf --allow-cast", 0, "close", counts={"close": 11})


@case
def ties():
    """A head may be spelled out or dropped, but only where it is the embedding."""
    tensors = rotary(source())
    write("tied.gguf", tensors)
    write("spelled.gguf", tensors | {"output.weight": tensors["token_embd.weight"]})
    write("other.gguf", tensors | {"output.weight": -tensors["token_embd.weight"]})
    write("headed.gguf", without(tensors, "token_embd.weight") | {"output.weight": tensors["token_embd.weight"]})
    yield step("compare hf headed.gguf", 1, "broken", says=["no token_embd"])
    for line in ("hf spelled.gguf", "spelled.gguf hf", "spelled.gguf tied.gguf", "tied.gguf spelled.gguf"):
        yield step(f"compare {line}", 0, "equivalent", entries={"output.weight": equivalent("tie")})
    yield step("compare hf other.gguf", 1, "different", entries={"output.weight": differs("scaled")})
    yield step("compare other.gguf hf", 1, "different", entries={"output.weight": MISSING})
    yield step("compare tied.gguf other.gguf", 1, "different", entries={"output.weight": EXTRA})


@case
def adapter():
    """A merged LoRA adapter is permuted with the matrix that it changes."""
    tensors = source(dtype=torch.float32)
    down, up = torch.randn(2, 32), torch.randn(32, 2)
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    save_st({f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, "lora/adapter_model.safetensors")
    write_json("lora/adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]})
    write("merged.gguf", rotary(tensors | {Q: tensors[Q] + (up @ down).numpy()}), matrices=Type.F32)
    write("base.gguf", rotary(tensors), matrices=Type.F32)
    yield step("compare hf merged.gguf --adapter lora", 0, "equivalent", entries={Q: equivalent("permute", "adapter")})
    yield step("compare hf base.gguf --adapter lora", 1, "different", says=["adapter not applied"])


@case
def unknown_architecture():
    """Equal values are reported, and prove nothing of a layout. Two GGUF files need no table."""
    write("a.gguf", source("novel"), "novel")
    says = ["`novel`, is not known", "11 of the export's 11 tensors", "parity"]
    yield step("compare hf a.gguf", 2, "error", counts={"compared": 11}, says=says, never_says=["Proposed rule"])
    yield step("check a.gguf", 2, "error", codes=["unknown-architecture"])
    yield identical(11, f"compare a.gguf {copy_of('a.gguf')}")
    File("a.gguf").save("scaled.gguf", {"novel.logit_scale": 0.5})
    yield step("compare a.gguf scaled.gguf", 1, "different", says=["logit_scale is 0.5"])
