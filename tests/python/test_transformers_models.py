"""Live transformers models against what `save_pretrained` writes."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import samemodel
from networks import named, nudge
from samemodel import _live

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
KINDS = {
    "gpt_neox": {},
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 3},
    "qwen2_moe": {"num_key_value_heads": 1, "num_experts": 4, "moe_intermediate_size": 8},
}


def small(kind):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL, **TOKENS, **KINDS[kind]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_passes_against_its_folder_and_any_changed_weight_fails(kind, tmp_path):
    model = small(kind)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    for live in model, loaded, torch.compile(model):
        samemodel.assert_same(live, tmp_path, strict=True)
    samemodel.assert_same(tmp_path, loaded, strict=True)
    for parameter in loaded.parameters():
        before = parameter.detach().clone()
        nudge(parameter)
        assert samemodel.compare(loaded, tmp_path).counts.different == 1
        parameter.data.copy_(before)


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral"])
def test_the_form_in_memory_passes_too(kind, tmp_path):
    model = small(kind)
    model.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors").keys() != model.state_dict().keys()
    model.save_pretrained(tmp_path / "raw", save_original_format=False)
    torch.save({"model": {f"net.{name}": it for name, it in model.state_dict().items()}}, tmp_path / "nested.pt")
    for other in tmp_path / "raw", tmp_path / "nested.pt", model.state_dict(), small(kind):
        samemodel.assert_same(model, other)
        samemodel.assert_same(other, model)
    samemodel.assert_same(model, load_file(tmp_path / "saved/model.safetensors"))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_loaded_model_is_verified_against_the_receipt_of_its_folder(kind, tmp_path):
    small(kind).save_pretrained(folder := tmp_path / "release")
    samemodel.check(folder, receipt=(receipt := tmp_path / "receipt.json"))
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert samemodel.verify(receipt, loaded).verdict == "sound"
    assert "has no config.json" in str(report := samemodel.verify(receipt, loaded, strict=True))
    assert not report
    nudge(loaded.lm_head.weight)
    assert samemodel.verify(receipt, loaded).verdict == "different"


def test_exchanged_and_lost_experts_are_caught(tmp_path):
    model, file = small("mixtral"), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    saved = {name: tensor.clone() for name, tensor in load_file(file).items()}
    gate, up = (f"model.layers.1.block_sparse_moe.experts.2.{part}.weight" for part in ("w1", "w3"))
    save_file(saved | {gate: saved[up], up: saved[gate]}, file)
    assert [entry.cause for entry in samemodel.compare(model, tmp_path).entries if entry.cause] == ["swapped"] * 2
    save_file({name: tensor for name, tensor in saved.items() if name != up}, file)
    assert samemodel.compare(model, tmp_path).verdict == "broken"


def test_unfused_experts_are_views_of_the_model(tmp_path):
    model = small("mixtral")
    model.save_pretrained(tmp_path)
    storages = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    side, _ = _live.lend_pair(model, tmp_path, None)
    assert any(name.endswith("w3.weight") for name in side.state.values)
    assert {tensor.untyped_storage().data_ptr() for tensor in side.state.values.values()} == storages


def test_frozen_modules_are_followed_through_unfusing(tmp_path):
    model, file = small("mixtral"), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    save_file({name: it.clone() for name, it in load_file(file).items() if ".experts." not in name}, file)
    model.model.layers[0].mlp.experts.requires_grad_(False)
    report = samemodel.compare(model, tmp_path, allow_missing_frozen=True)
    assert [name.split(".")[2] for name in named(report, "ignored") + named(report, "missing")] == [*"0" * 9, *"1" * 9]


def test_names_that_are_never_saved_are_not_missed(tmp_path):
    sizes = {f"{side}coder_{part}": 2 for side in ("en", "de") for part in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.MarianConfig(vocab_size=50, d_model=8, pad_token_id=0, decoder_start_token_id=0, **sizes)
    model = transformers.MarianMTModel(config)
    model.save_pretrained(tmp_path)
    assert not any("embed_positions" in name for name in load_file(tmp_path / "model.safetensors"))
    samemodel.assert_same(model, tmp_path)


@pytest.mark.parametrize("kind", ["gpt_neox", "llama"])
def test_a_decoder_is_exported_from_its_folder_and_matched_without_its_cache(kind, tmp_path):
    small(kind).save_pretrained(tmp_path)
    model, ids = small(kind), torch.randint(50, (1, 7))
    for parameter in model.parameters():
        nudge(parameter)
    example = {"attention_mask": torch.ones_like(ids), "input_ids": ids}
    report = samemodel.export_onnx(model, example, tmp_path / "model.onnx", weights=tmp_path / "model.safetensors")
    assert "batch=5.output.logits" in [entry.export for entry in report.entries]
    assert samemodel.parity(small(kind), tmp_path / "model.onnx", [example])
    nudge(model.get_output_embeddings().weight)
    assert samemodel.parity(model, tmp_path / "model.onnx", [example]).verdict == "different"


def test_a_live_config_is_compared_with_the_folders(tmp_path):
    model = small("llama")
    model.save_pretrained(tmp_path)
    assert samemodel.compare(model, tmp_path).scope.proved == ["weights", "settings"]
    model.config.rms_norm_eps = 0.1
    for report in samemodel.compare(model, tmp_path), samemodel.compare(tmp_path, model):
        assert (report.verdict, "rms_norm_eps" in str(report)) == ("different", True)
    assert samemodel.compare(model, tmp_path, ignore_setting=["rms_norm_eps"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_buffer_that_no_file_holds_must_be_what_the_config_builds(dtype, tmp_path):
    model = small("llama").to(dtype)
    model.save_pretrained(tmp_path)
    loaded, seed = AutoModelForCausalLM.from_pretrained(tmp_path), torch.get_rng_state()
    assert samemodel.compare(model, tmp_path) and samemodel.compare(tmp_path, loaded)
    assert torch.equal(seed, torch.get_rng_state())
    loaded.model.rotary_emb.inv_freq[1] *= 2
    for report in samemodel.compare(loaded, tmp_path), samemodel.compare(tmp_path, loaded):
        assert (report.verdict, "model.rotary_emb.inv_freq" in str(report)) == ("different", True)


def test_dynamic_rope_passes_after_a_long_input(tmp_path):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}, "max_position_embeddings": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SMALL, **TOKENS, **rope))
    model.save_pretrained(tmp_path)
    model(torch.ones(1, 9, dtype=torch.long))
    assert not torch.equal(model.model.rotary_emb.inv_freq, model.model.rotary_emb.original_inv_freq)
    samemodel.assert_same(model, tmp_path)


def test_a_live_generation_config_is_compared_with_the_folders(tmp_path):
    model, twin = small("llama"), small("llama")
    model.save_pretrained(tmp_path)
    model.generation_config.eos_token_id = [2, 3]
    for report in (samemodel.compare(model, other) for other in (tmp_path, twin)):
        assert (report.verdict, "eos_token_id" in str(report)) == ("different", True)
    model.save_pretrained(tmp_path)
    samemodel.assert_same(model, tmp_path)
    (tmp_path / "generation_config.json").unlink()
    samemodel.assert_same(tmp_path, twin)
    assert samemodel.compare(tmp_path, model).verdict == "different"
