"""Each supported architecture as llama.cpp's converter writes it, and with faults planted in that file."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

import llama_cpp
from gguf_kit import (
    DECODER,
    File,
    convert,
    interleaved,
    save_byte_level,
    save_model,
    save_sentencepiece,
    save_word_piece,
)
from kit import IGNORED, MISSING, case, differs, edit_json, equivalent, save_st, step, write_json

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
GEMMA = DECODER | {"head_dim": 8, "pad_token_id": 0}
WINDOWED = GEMMA | {"query_pre_attn_scalar": 8, "sliding_window": 16}
BERT = {
    "vocab_size": 24,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
}
EMBEDDING = "token_embd.weight"


def stored(name):
    return load_file("hf/model.safetensors")[name].float().numpy()


def honest(path="good.gguf", flags="", **expected):
    """It passes without a warning in both directions, and is sound."""
    yield step(f"compare hf {path} --strict {flags}", 0, "equivalent", **expected)
    yield step(f"compare {path} hf --strict {flags.replace('--allow-missing', '--ignore')}", 0, "equivalent")
    yield step(f"check {path} --strict", 0, "sound")


def planted(tensors, *says, flags="", **entries):
    """Puts in `tensors`, changes one value of the embedding and doubles epsilon. Each must be found, and no more."""
    file = File()
    file.tensors[EMBEDDING][3, 5] += 1
    key = next(key for key in file.metadata if key.endswith("epsilon"))
    file.save("faulty.gguf", {key: 2 * file.metadata[key]}, tensors)
    entries = {EMBEDDING: differs("few-elements", first_index=[3, 5])} | {name: differs() for name in tensors} | entries
    counts = {"different": len(tensors) + 1, "missing": 0, "extra": 0}
    line = f"compare hf faulty.gguf {flags}"
    yield step(line, 1, "different", counts=counts, entries=entries, says=["epsilon is", *says])


def needlessly_permuted():
    name = "blk.0.attn_q.weight"
    yield from planted({name: interleaved(File().tensors[name], 4)}, "attn_q.weight: permuted as for Llama")


def experts_exchanged(name="blk.0.ffn_up_exps.weight"):
    yield from planted({name: File().tensors[name][[1, 0, 2]]}, **{name: differs("reordered")})


def norm_copied(name, source):
    says = f"{name}: the `offset` step was left out"
    yield from planted({name: stored(source)}, says, **{name: differs("shifted")})


@case
def llama():
    """Q and K are permuted, biases too, and Llama 3's scaling becomes a tensor that is checked by value."""
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 100}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    settings = {"num_hidden_layers": 2, "max_position_embeddings": 512, "attention_bias": True, "rope_parameters": rope}
    save_model("LlamaForCausalLM", **DECODER | settings, tie_word_embeddings=True)
    save_byte_level()
    convert()
    convert("fused.gguf", "--fuse-qkv")
    entries = {"blk.1.attn_k.bias": equivalent("permute"), "rope_freqs.weight": equivalent("derive")}
    yield from honest(entries=entries, counts={"compared": 29})
    yield from honest("fused.gguf", entries={"blk.0.attn_qkv.weight": equivalent("concat", "permute")})
    good = File().tensors
    assert 1 < good["rope_freqs.weight"][1] < 32
    faults = {
        "blk.0.attn_q.bias": stored("model.layers.0.self_attn.q_proj.bias"),
        "blk.0.attn_k.weight": interleaved(interleaved(stored("model.layers.0.self_attn.k_proj.weight"), 2), 2),
        "blk.0.ffn_up.weight": good["blk.1.ffn_up.weight"],
        "rope_freqs.weight": good["rope_freqs.weight"] * [1, 1.001, 1],
    }
    yield from planted(faults, "q.bias: the `permute` step was left out", "holds the source's model.layers.1.mlp.up")
    yield step("compare faulty.gguf hf", 1, "different", counts={"different": 5}, says=["must be undone"])
    File().save("unscaled.gguf", tensors={"rope_freqs.weight": None})
    yield step("compare hf unscaled.gguf", 1, "different", entries={"rope_freqs.weight": MISSING})
    yield step("compare hf/model.safetensors good.gguf", 1, "different", counts={"extra": 1}, says=["config.json"])


@case
def mistral():
    """Heads that are not the width over their number, a head of its own, f16, and a window that llama.cpp ignores."""
    save_model("MistralForCausalLM", dtype=torch.float16, **DECODER, head_dim=8, sliding_window=16)
    save_sentencepiece()
    convert("good.gguf", "--outtype", "f16")
    yield step("compare hf good.gguf", 1, "different", says=["sliding_window is 16.*from token 17 on"])
    yield from honest(flags="--ignore-setting sliding_window")
    name = "blk.0.attn_k.weight"
    wrong = interleaved(stored("model.layers.0.self_attn.k_proj.weight"), 4)
    yield from planted({name: wrong}, "wrong head count, 4", flags="--ignore-setting sliding_window")
    File().save("headless.gguf", tensors={"output.weight": None})
    yield step("compare hf headless.gguf", 1, "different", entries={"lm_head.weight": MISSING}, says=["values differ"])


@case
def mixtral():
    """Experts are stacked, whether the source holds them apart or, as transformers 5 does in memory, fused."""
    model = save_model("MixtralForCausalLM", **DECODER, num_local_experts=3)
    save_sentencepiece()
    convert()
    shutil.copytree("hf", "fused")
    save_st(model.state_dict(), "fused/model.safetensors")
    yield from honest(entries={"blk.0.ffn_down_exps.weight": equivalent("concat")})
    yield step("compare fused good.gguf", 0, "equivalent", entries={"blk.0.ffn_up_exps.weight": equivalent("split")})
    yield step("compare good.gguf fused", 0, "equivalent")
    yield from experts_exchanged()
    yield step("compare fused faulty.gguf", 1, "different", counts={"different": 2})
    yield step("compare faulty.gguf hf", 1, "different", counts={"different": 3})


@case
def qwen2():
    """Nothing is permuted, and YaRN is metadata."""
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 16}
    save_model("Qwen2ForCausalLM", **DECODER, rope_parameters=rope)
    save_byte_level()
    convert(pre_tokenizer="qwen2")
    yield from honest()
    yield from needlessly_permuted()
    File().save("unscaled.gguf", {"qwen2.rope.scaling.type": None, "qwen2.rope.scaling.factor": None})
    yield step("compare hf unscaled.gguf", 1, "different", says=['rope_type is "yarn"', "factor is 4"])


@case
def qwen2_moe():
    """Stacked experts, and a shared one with its gate."""
    save_model("Qwen2MoeForCausalLM", **DECODER, **EXPERTS, shared_expert_intermediate_size=6)
    save_byte_level()
    convert(pre_tokenizer="qwen2")
    yield from honest()
    yield from experts_exchanged()
    File().save("wider.gguf", {"qwen2moe.expert_feed_forward_length": 8})
    assert "wrong shape" in llama_cpp.run("wider.gguf", [1])
    yield step(
        "compare hf wider.gguf", 1, "broken", codes=["gguf-metadata"], says=["llama.cpp expects 8 in place of 4"]
    )
    # Without the key, llama.cpp divides the dense width among the experts in use, which here gives the same.
    File().save("unstated.gguf", {"qwen2moe.expert_feed_forward_length": None})
    assert llama_cpp.run("unstated.gguf", [1]) == llama_cpp.run("good.gguf", [1])
    yield step("check unstated.gguf", 0, "sound")


@case
def muse_glimmer():
    """The converter makes up the norms of Q and K, to hold a factor of the config."""
    vision = {"hidden_size": 8, "intermediate_size": 4, "num_attention_heads": 2, "num_hidden_layers": 1}
    vision |= {"patch_size": 1, "pos_emb_height": 2, "pos_emb_width": 2}
    text = DECODER | {"head_dim": 8, "num_hidden_layers": 2, "sliding_window": 16}
    sizes = {"out_hidden_size": 32, "projector_hidden_size": 4}
    save_model("MuseGlimmerForConditionalGeneration", text_config=text, vision_config=vision, **sizes)
    save_byte_level()
    convert(pre_tokenizer="gpt-2")
    flags = "--allow-missing *vision_*"
    yield step(f"compare hf good.gguf {flags}", 0, "equivalent")
    yield step("check good.gguf --strict", 0, "sound")
    name = "blk.1.attn_q_norm.weight"
    yield from planted({name: File().tensors["blk.1.attn_k_norm.weight"]}, flags=flags)


@case
def qwen3():
    """Q and K have norms. A model without a head converts too."""
    save_model("Qwen3Model", **DECODER, head_dim=8)
    save_byte_level()
    convert(pre_tokenizer="qwen2")
    yield from honest()
    yield from needlessly_permuted()


@case
def qwen3_moe():
    """Stacked experts beside the norms of Q and K."""
    save_model("Qwen3MoeForCausalLM", **DECODER, **EXPERTS, norm_topk_prob=True)
    save_byte_level()
    convert(pre_tokenizer="qwen2")
    yield from honest()
    yield from experts_exchanged("blk.0.ffn_down_exps.weight")


@case
def gemma():
    """Norms are stored plus one, which the converter works out in f16 for an f16 source."""
    save_model("GemmaForCausalLM", dtype=torch.float16, **GEMMA)
    save_sentencepiece()
    edit_json("hf/config.json", lambda config: config.update(pad_token_id=None))
    convert("good.gguf", "--outtype", "f16")
    yield step("compare hf good.gguf --strict", 0, "equivalent", entries={"output_norm.weight": equivalent("offset")})
    yield step("compare good.gguf hf --strict", 0, "equivalent")
    # The converter gives every Gemma the id of a token that this vocabulary is too small for.
    yield step("check good.gguf", 0, "sound", says=["eot_token_id is 107"])
    yield from norm_copied("output_norm.weight", "model.norm.weight")


@case
def gemma2():
    """Four norms in a layer, of which post_attention_layernorm is not the one that Llama's table would make it."""
    save_model("Gemma2ForCausalLM", **WINDOWED)
    save_sentencepiece()
    convert()
    yield from honest()
    yield from norm_copied("blk.0.post_ffw_norm.weight", "model.layers.0.post_feedforward_layernorm.weight")
    File().save("uncapped.gguf", {"gemma2.attn_logit_softcapping": 5.0, "gemma2.attention.sliding_window": None})
    yield step("compare hf uncapped.gguf", 1, "different", says=["softcapping is 50", "sliding_window is 16"])


@case
def gemma3():
    """Rows beyond the vocabulary are dropped, but no row that a token has."""
    save_model("Gemma3ForCausalLM", **WINDOWED | {"vocab_size": 40})
    save_byte_level()
    convert()
    file = File()
    assert len(file.tensors[EMBEDDING]) == 33
    # The converter still lists 40 tokens, and llama.cpp refuses that.
    shutil.move("good.gguf", "padded.gguf")
    yield step("check padded.gguf", 1, "broken", says=["number of tokens"])
    lists = ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
    file.save("good.gguf", {key: file.metadata[key][:33] for key in lists})
    yield step("compare hf good.gguf --strict", 0, "equivalent", says=["last 7 of 40 rows"])
    yield from norm_copied("blk.0.attn_q_norm.weight", "model.layers.0.self_attn.q_norm.weight")
    File().save("short.gguf", tensors={EMBEDDING: File().tensors[EMBEDDING][:29]})
    yield step("compare hf short.gguf", 1, "broken", entries={EMBEDDING: differs("cropped")})


@case
def gemma3_vision():
    """The language model is nested, and the vision tower, whose layers have the same names, is left behind."""
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    rope = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 2e4}}
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 4, "patch_size": 2}
    text = WINDOWED | {"rope_parameters": rope}
    save_model("Gemma3ForConditionalGeneration", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    save_sentencepiece()
    convert()
    yield step("compare hf good.gguf", 1, "different", counts={"different": 0}, says=["--allow-missing '.vision_tower"])
    flags = "--allow-missing *vision_tower.* --allow-missing *multi_modal_projector.*"
    yield from honest(flags=flags)
    File().save("one-base.gguf", {"gemma3.rope.freq_base_swa": None})
    yield step(f"compare hf one-base.gguf {flags}", 1, "different", says=["sliding_attention.rope_theta is 20000"])


@case
def phi3():
    """Fused matrices stay as they are, and LongRoPE's factors become tensors."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "long_factor": [1.1, 2.3, 7.7], "short_factor": [1.0, 1.1, 1.2]}
    save_model("Phi3ForCausalLM", **DECODER, rope_parameters=rope, original_max_position_embeddings=16)
    save_sentencepiece()
    convert()
    yield from honest(entries={"rope_factors_long.weight": equivalent("derive")})
    good = File().tensors
    faults = {"rope_factors_long.weight": good["rope_factors_short.weight"]}
    yield from planted(faults | {"blk.0.ffn_up.weight": good["blk.0.ffn_up.weight"][[*range(8, 16), *range(8)]]})


@case
def gpt2():
    """Conv1D's matrices are transposed, the square one too, and the causal mask of older checkpoints is no weight."""
    sizes = {"vocab_size": 32, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16, "n_ctx": 16}
    save_model("GPT2LMHeadModel", **sizes, bos_token_id=1, eos_token_id=2)
    save_byte_level()
    convert()
    state = {name.removeprefix("transformer."): value for name, value in load_file("hf/model.safetensors").items()}
    save_st(state | {"h.0.attn.bias": torch.ones(1, 1, 16, 16).tril()}, "hf/model.safetensors")
    name = "blk.0.attn_output.weight"
    yield from honest(entries={name: equivalent("transpose"), "h.0.attn.bias": IGNORED})
    yield from planted({name: stored("h.0.attn.c_proj.weight")}, "the `transpose` step was left out")


@case
def bert():
    """WordPiece is respelled, the pooling mode carries over, and the pooler's weights are lost."""
    save_model("BertModel", **BERT)
    save_word_piece()
    write_json("hf/modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
    write_json("hf/1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    convert(pre_tokenizer="bert-bge")
    flags = "--allow-missing pooler.*"
    yield step("compare hf good.gguf", 1, "different", counts={"missing": 2}, says=["--allow-missing '.pooler"])
    yield from honest(flags=flags)
    yield from planted({"blk.0.attn_q.weight": File().tensors["blk.0.attn_k.weight"]}, "holds the source", flags=flags)
    File().save("pooled.gguf", {"bert.pooling_type": 2, "bert.attention.causal": True})
    yield step(f"compare hf pooled.gguf {flags}", 1, "different", says=["pooling_type is 2", "causal is true"])


@case
def splits():
    """The converter's splits are one model from any of them and from their folder, with no tensor in the first."""
    save_model("LlamaForCausalLM", **DECODER)
    save_sentencepiece()
    Path("split").mkdir()
    convert("split/m.gguf", "--split-max-tensors", "7", "--no-tensor-first-split")
    first, second, third = (f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3))
    for path in (f"split/{first}", f"split/{third}", "split"):
        yield step(f"compare hf {path} --strict", 0, "equivalent", counts={"compared": 12})
    shutil.copytree("split", "lost", ignore=lambda *_: [second])
    for path in ("lost", f"lost/{first}"):
        yield step(f"check {path}", 1, "broken", says=[f"lost a split: {second}"])
    shutil.copy(f"split/{first}", "renamed.gguf")
    yield step("inspect renamed.gguf", 1, "broken", says=["split 1 of 3"])
    yield {"overwrite": f"split/{second}", "with": f"split/{third}"}
    yield step("check split", 1, "broken", says=["is not split 2"])
