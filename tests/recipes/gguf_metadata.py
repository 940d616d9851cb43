"""GGUF's metadata against a config and a tokenizer, and against itself. The honest files are the converter's."""

import shutil
from pathlib import Path

from gguf_kit import DECODER, File, convert, replaced, save_byte_level, save_model, save_sentencepiece
from kit import case, edit_json, step

SMALLEST = DECODER | {"hidden_size": 4, "intermediate_size": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
TOKENIZER = "tokenizer.ggml."


def converted(save_tokenizer, **settings):
    save_model("LlamaForCausalLM", **SMALLEST | settings, tie_word_embeddings=True)
    save_tokenizer()
    convert()
    return File()


def each_is_found(file, faults):
    """Each fault alone fails the model, against the folder and against the honest file, and can be ignored."""
    yield step("compare hf good.gguf --strict", 0, "equivalent")
    for name, (key, value, says) in faults.items():
        file.save(f"{name}.gguf", {key: value})
        yield step(f"compare hf {name}.gguf", 1, "different", counts={"different": 0}, says=[says])
        yield step(f"compare good.gguf {name}.gguf", 1, "different", counts={"different": 0})
        yield step(f"compare hf {name}.gguf --ignore-setting {key} --strict", 0, "equivalent")


@case
def config():
    """A key that is left out counts as llama.cpp's default, and a number as the f32 that holds it."""
    rope = {"rope_type": "linear", "rope_theta": 123456.7, "factor": 2.0}
    file = converted(save_sentencepiece, rope_parameters=rope)
    faults = {
        "base": ("llama.rope.freq_base", None, "rope_theta is 123456.7 .* comes to 10000"),
        "factor": ("llama.rope.scaling.factor", 4.0, "factor is 2.0"),
        "turned": ("llama.rope.dimension_count", 1, "dimension_count is 1"),
        "context": ("llama.context_length", 32, "max_position_embeddings is 64"),
        "epsilon": ("llama.attention.layer_norm_rms_epsilon", 1e-3, "rms_norm_eps is 1e-6"),
    }
    yield from each_is_found(file, faults)
    yield step("compare hf base.gguf --ignore-setting rope_theta --strict", 0, "equivalent")
    yield step("compare hf base.gguf --weights-only", 0, "equivalent")
    yield step("compare base.gguf hf", 1, "different", says=["freq_base is not set in the source"])
    file.save("lean.gguf", {"llama.attention.key_length": None, "llama.vocab_size": None, "general.name": "Other"})
    yield step("compare hf lean.gguf --strict", 0, "equivalent")
    yield step("compare good.gguf lean.gguf --strict", 0, "identical")
    # llama.cpp does not read this key for this architecture.
    file.save("novel.gguf", {"llama.attention.scale": 0.5})
    yield step("compare hf novel.gguf", 0, "equivalent")
    for folder, change in {"relu": {"hidden_act": "relu"}, "cohere": {"model_type": "cohere"}}.items():
        shutil.copytree("hf", folder)
        edit_json(f"{folder}/config.json", lambda config, change=change: config.update(change))
        yield step(f"compare {folder} good.gguf", 1, "different", says=[f'is "{folder}"'])


@case
def byte_level():
    """Tokens, their types, merges, special tokens, the chat template and the pre-tokenizer's name."""
    file = converted(save_byte_level)
    tokens, types, merges = (file.metadata[TOKENIZER + key] for key in ("tokens", "token_type", "merges"))
    faults = {
        "token": (TOKENIZER + "tokens", replaced(tokens, 9, "zz"), 'token 9 is .* "zz"'),
        "plain": (TOKENIZER + "token_type", replaced(types, 0, 1), '"<turn>", is "special"'),
        "hidden": (TOKENIZER + "token_type", replaced(types, 9, 3), '"control" in the export'),
        "order": (TOKENIZER + "merges", [merges[1], merges[0], *merges[2:]], "merges differ in 2 places"),
        "eos": (TOKENIZER + "eos_token_id", 0, "eos_token_id is 2"),
        "bos": (TOKENIZER + "add_bos_token", True, "add_bos_token"),
        "template": ("tokenizer.chat_template", "{{ messages }}", "chat_template is"),
        "untemplated": ("tokenizer.chat_template", None, "chat_template is .* not set"),
    }
    yield from each_is_found(file, faults)
    file.save("pre.gguf", {TOKENIZER + "pre": None})
    yield step("check pre.gguf", 0, "sound", says=["pre-tokenizer's name"])
    file.save("bare.gguf", {key: None for key in file.metadata if key.startswith("tokenizer.")})
    yield step("compare hf bare.gguf", 1, "broken", says=["lost the source's tokenizer"])


@case
def sentencepiece():
    """Scores stand in for merges. The folder may hold tokenizer.model, tokenizer.json or both."""
    import transformers

    file = converted(save_sentencepiece)
    tokens, scores = file.metadata[TOKENIZER + "tokens"], file.metadata[TOKENIZER + "scores"]
    faults = {
        "score": (TOKENIZER + "scores", replaced(scores, 5, -100.0), "scores differ in 1 place: token 5"),
        "added": (TOKENIZER + "tokens", replaced(tokens, 28, "[PAD28]"), 'token 28 is "<turn>"'),
        "bos": (TOKENIZER + "add_bos_token", False, "add_bos_token is true"),
    }
    yield from each_is_found(file, faults)
    shutil.copytree("hf", "both")
    transformers.AutoTokenizer.from_pretrained("hf").backend_tokenizer.save("both/tokenizer.json")
    shutil.copytree("both", "whole")
    Path("whole/tokenizer.model").unlink()
    yield step("compare both good.gguf --strict", 0, "equivalent")
    yield step("compare both score.gguf", 1, "different", codes=["tokenizer"])
    yield step("compare whole good.gguf --strict", 0, "equivalent", says=["scores .* were not compared"])
    yield step("compare whole added.gguf", 1, "different", codes=["tokenizer"])
    shutil.copytree("hf", "untokenized", ignore=shutil.ignore_patterns("tokenizer*"))
    file.save("eos.gguf", {TOKENIZER + "eos_token_id": 5})
    yield step("compare untokenized good.gguf", 0, "equivalent", says=["source has no tokenizer"])
    yield step("compare untokenized eos.gguf", 1, "different", says=["eos_token_id is 2"])


@case
def contradictions():
    """`check` holds the metadata to the tensors."""
    file = converted(save_sentencepiece, num_hidden_layers=2)
    yield step("check good.gguf --strict", 0, "sound")
    tokens = {TOKENIZER + key: file.metadata[TOKENIZER + key][:-1] for key in ("tokens", "scores", "token_type")}
    faults = {
        "layers": ({"llama.block_count": 3}, {}, "lacks blk.2.*block_count is 3"),
        "heads": ({"llama.attention.head_count_kv": 2}, {}, "attn_k.weight is .* expects 4"),
        "tokens": (tokens, {}, "expects 31 in place of 32, from the number of tokens"),
        "epsilon": ({"llama.attention.layer_norm_rms_epsilon": None}, {}, "no llama.attention.layer_norm_rms_epsilon"),
        "norm": ({}, {"output_norm.weight": None}, "lacks output_norm.weight"),
        "scores": ({TOKENIZER + "scores": tokens[TOKENIZER + "scores"]}, {}, "31 items for 32 tokens"),
        "tensor": ({}, {"blk.1.ffn_up.weight": None}, "lacks blk.1.ffn_up.weight"),
    }
    for name, (metadata, tensors, says) in faults.items():
        file.save(f"{name}.gguf", metadata, tensors)
        yield step(f"check {name}.gguf", 1, "broken", says=[says])
