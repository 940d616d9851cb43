"""GGUF files and folders that were written by hand, and so leave out what the converter and transformers state."""

import gguf
import torch

from gguf_files import LAYER
from gguf_kit import File, finish
from kit import case, save_st, step, write_json

TOKENS = ["<s>", "</s>", "<turn>", "a", "b", "ab"]
CONFIG = {"model_type": "mistral", "hidden_size": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
CONFIG |= {"num_hidden_layers": 1, "intermediate_size": 4, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
SIZES = {"embedding_length": 4, "attention.head_count": 2, "block_count": 1, "feed_forward_length": 4}
SIZES |= {"vocab_size": len(TOKENS), "context_length": 64, "attention.layer_norm_rms_epsilon": 1e-5}
KEY = "tokenizer.ggml."


def write(path, metadata, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    finish(writer)


def pair(metadata=(), **folders):
    """good.gguf, and a folder for each change to the config."""
    modules = {"model.embed_tokens": ("token_embd", (len(TOKENS), 4)), "model.norm": ("output_norm", (4,))}
    modules |= {f"model.layers.0.{name}": (f"blk.0.{it}", (4,) * len(shape)) for name, (it, shape) in LAYER.items()}
    # A head of two dimensions is the same in both rotary orders.
    state = {name: torch.randn(shape) for name, (_, shape) in modules.items()}
    for folder, change in folders.items():
        save_st({f"{name}.weight": value for name, value in state.items()}, f"{folder}/model.safetensors")
        write_json(f"{folder}/config.json", CONFIG | {"vocab_size": len(TOKENS), "sliding_window": None} | change)
    sizes = {f"llama.{key}": value for key, value in SIZES.items()} | {KEY + "model": "none"}
    write("good.gguf", sizes | dict(metadata), {f"{modules[name][0]}.weight": value for name, value in state.items()})
    return File()


@case
def untied():
    """GGUF ties a head that it lacks, and transformers leaves it random where the config denies the tie."""
    untied = {"tie_word_embeddings": False}
    classes = {"causal": "MistralForCausalLM", "headless": "MistralModel"}
    pair(tied={"tie_word_embeddings": True}, **{name: untied | {"architectures": [it]} for name, it in classes.items()})
    for line, verdict in {"compare {} good.gguf": "different", "compare good.gguf {}": "broken"}.items():
        yield step(line.format("causal"), 1, verdict, says=["random"])
        yield step(line.format("tied"), 0, "equivalent")
        yield step(line.format("headless"), 0, "equivalent")


@case
def window():
    """llama.cpp does not apply a window to this architecture, whatever the file states."""
    pair({"llama.attention.sliding_window": 16}, stated={"sliding_window": 16}, wide={"sliding_window": 64})
    yield step("compare stated good.gguf", 1, "different", says=["sliding_window is 16.*from token 17 on"])
    yield step("compare wide good.gguf", 0, "equivalent")


@case
def special_tokens():
    """A token is special once it has a role, and a role that only GGUF names must fall on such a token."""
    stated = {"model": "gpt2", "pre": "gpt-2", "tokens": TOKENS, "token_type": [3, 3, 3, 1, 1, 1], "merges": ["a b"]}
    stated |= {"bos_token_id": 0, "eos_token_id": 1, "eot_token_id": 2, "add_bos_token": True}
    file = pair({KEY + key: value for key, value in stated.items()}, hf={})
    model = {"type": "BPE", "vocab": {token: id for id, token in enumerate(TOKENS)}, "merges": ["a b"]}
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    added = [{"id": 2, "content": "<turn>", "special": True}]
    write_json("hf/tokenizer.json", {"model": model, "added_tokens": added, "pre_tokenizer": stage})
    write_json("hf/tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True})
    yield step("compare hf good.gguf --strict", 0, "equivalent")
    faults = {
        "eot_token_id": (3, 'ordinary token "a"'),
        "add_bos_token": (False, "add_bos_token is true"),
        "model": ("llama", 'tokenizer.ggml.model is "llama"'),
    }
    for key, (value, says) in faults.items():
        file.save(f"{key}.gguf", {KEY + key: value})
        yield step(f"compare hf {key}.gguf", 1, "different", says=[says])
    file.save("padded.gguf", {KEY + "padding_token_id": 4})
    yield step("compare hf padded.gguf --strict", 1, "equivalent", says=['ordinary token "b"'])


@case
def container():
    """A file without sizes claims to be no whole model, and its rows cannot be permuted."""
    weight = torch.randn(4, 4)
    save_st({"model.layers.0.self_attn.q_proj.weight": weight}, "a.safetensors")
    write("bare.gguf", {}, {"blk.0.attn_q.weight": weight})
    write("layered.gguf", {"llama.block_count": 1}, {"blk.0.attn_q.weight": weight})
    yield step("check bare.gguf", 0, "sound", says=["no llama.block_count"])
    yield step("check layered.gguf", 1, "broken", says=["lacks blk.0.attn_k"])
    yield step("compare a.safetensors bare.gguf", 2, "error", says=["gives attention.head_count"])


@case
def learned_bias():
    """Only a mask called attn.bias may be left out."""
    embedding = torch.randn(4, 4)
    write("b.gguf", {}, {"token_embd.weight": embedding})
    for name, bias in {"mask": torch.ones(1, 1, 4, 4), "learned": torch.randn(4)}.items():
        save_st({"model.embed_tokens.weight": embedding, "model.layers.0.attn.bias": bias}, f"{name}.safetensors")
    yield step("compare mask.safetensors b.gguf", 0, "equivalent", counts={"ignored": 1})
    yield step("compare learned.safetensors b.gguf", 1, "different", counts={"missing": 1})
