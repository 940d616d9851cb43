"""Which tensor names an export's loader reads, ties and rebuilds."""

import copy
import re

import diffusers
import torch
import transformers as tf
from safetensors.torch import load_file, save_model

from kit import FAILS, Net, case, passes, prefixed, save_st, step, without
from loader_kit import decoder, encoder, export, loads, lora, save_adapter, shaken, twin


def gpt2(**more):
    return shaken(
        tf.GPT2LMHeadModel(
            tf.GPT2Config(
                vocab_size=16, n_embd=4, n_layer=2, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0, **more
            )
        )
    )


def renamed_export(prefix, model):
    """A checkpoint whose names carry a prefix, one export without it and one that kept it."""
    state = prefixed(model.state_dict(), prefix)
    torch.save(state, "a.pt")
    export(model, "clean")
    export(model, "kept", state)
    assert (loads("clean", model), loads("kept", model)) == ("same", "broken")


@case
def folder_keeps_module():
    """DataParallel's prefix is on both sides, and transformers finds none of the export's weights."""
    renamed_export("module.", decoder())
    yield step("compare a.pt clean", 0, "equivalent")
    yield step("compare a.pt kept", 1, "broken", says=["module"], codes=["not-loaded"])
    yield step("check kept", 1, "broken", codes=["not-loaded"])


@case
def folder_keeps_orig_mod():
    """Only the inner model was compiled, so `_orig_mod` stands in mid-name; the file alone has no loader and passes."""
    model = decoder()
    export(model, "source")
    compiled = copy.deepcopy(model)
    compiled.model = torch.compile(compiled.model)
    twin("source", "kept", compiled.state_dict())
    assert loads("kept", model) == "broken"
    yield step("compare source/model.safetensors kept/model.safetensors", 0, "equivalent", says=["_orig_mod"])
    yield step("compare source kept", 1, "broken", says=["_orig_mod"], codes=["not-loaded"])


@case
def folder_has_a_foreign_prefix():
    """A training module's attribute name, `net`, may be in the source but not in the export."""
    renamed_export("net.", gpt2())
    yield step("compare a.pt clean", 0, "equivalent")
    yield step("compare clean kept", 1, "broken", says=[r"\bnet\b"], codes=["not-loaded"])
    yield step("compare a.pt kept", 1, "broken", says=[r"\bnet\b"], codes=["not-loaded"])


@case
def peft_prefix_kept_after_a_merge():
    """The PeftModel's own state was saved after merging, so each name starts with `base_model.model.`."""
    model = decoder()
    export(model, "source")
    tuned = lora(model, "q_proj")
    save_adapter(tuned, "adapter")
    merged = tuned.merge_and_unload()
    export(merged, "clean")
    export(merged, "kept", tuned.state_dict())
    assert all(name.startswith("base_model.model.") for name in tuned.state_dict())
    assert (loads("clean", merged), loads("kept", merged)) == ("same", "broken")
    yield step("compare source clean --adapter adapter", 0, "equivalent")
    yield step("compare source kept --adapter adapter", 1, "broken", says=["base_model"], codes=["not-loaded"])


@case
def base_model_prefix_is_the_loaders_own():
    """transformers adds and removes a type's own prefix, and no other."""
    model = encoder()
    export(model, "source")
    twin("source", "own", prefixed(model.state_dict(), "bert."))
    twin("source", "foreign", prefixed(model.state_dict(), "model."))
    assert [loads(folder, model, tf.AutoModel) for folder in ("own", "foreign")] == ["same", "broken"]
    yield step("compare source own", 0, "equivalent")
    yield step("compare own source", 0, "equivalent")
    yield step("compare source foreign", 1, "broken", codes=["not-loaded"])


@case
def gamma_that_the_loader_does_not_rename():
    """transformers reads `LayerNorm.gamma` as `weight`, but not the gamma of Llama's norms."""
    for name, model, auto, norm in (
        ("bert", encoder(), tf.AutoModel, "LayerNorm"),
        ("llama", decoder(), tf.AutoModelForCausalLM, "norm"),
    ):
        export(model, name)
        twin(
            name,
            f"{name}-gamma",
            {
                key.replace(f"{norm}.weight", f"{norm}.gamma").replace(f"{norm}.bias", f"{norm}.beta"): value
                for key, value in model.state_dict().items()
            },
        )
        assert loads(f"{name}-gamma", model, auto) == ("same" if name == "bert" else "broken")
    yield step("compare bert bert-gamma", 0, "equivalent")
    yield step("compare llama llama-gamma", 1, FAILS, says=["norm"], codes=["not-loaded"])


@case
def gamma_is_the_real_name():
    """The norms of Wan's autoencoder call their parameter `gamma`; renamed to `weight`, it is never loaded."""
    shaken(
        diffusers.AutoencoderKLWan(
            base_dim=2,
            z_dim=1,
            dim_mult=[1],
            num_res_blocks=1,
            temperal_downsample=[],
            latents_mean=[0.0],
            latents_std=[1.0],
        )
    ).save_pretrained("source")
    twin("source", "copy")
    path = twin("source", "renamed") / "diffusion_pytorch_model.safetensors"
    save_st({name.replace(".gamma", ".weight"): value for name, value in load_file(path).items()}, path)
    lost = [
        diffusers.AutoencoderKLWan.from_pretrained(folder, output_loading_info=True, low_cpu_mem_usage=False)[1][
            "missing_keys"
        ]
        for folder in ("copy", "renamed")
    ]
    assert not lost[0] and lost[1]
    yield step("compare source copy", 0, "identical")
    yield step("compare source renamed", 1, FAILS, says=["norm"], codes=["not-loaded"])


@case
def shared_tensor_that_the_loader_does_not_restore():
    """Two layers shared a matrix and safetensors kept one name; transformers restores only the ties of its class."""
    model = decoder()
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    torch.save(model.state_dict(), "a.pt")
    unshared = decoder()
    export(unshared, "both", model.state_dict())
    save_model(model, export(unshared, "dropped") / "model.safetensors", {"format": "pt"})
    assert (loads("both", model), loads("dropped", model)) == ("same", "broken")
    yield passes("compare a.pt both")
    yield step("compare a.pt dropped/model.safetensors", 0, "equivalent")
    yield step("compare a.pt dropped", 1, "broken", says=["up_proj"], codes=["not-loaded"])


@case
def only_the_head_kept_of_a_tie():
    """transformers 5 restores the embedding from the head, and 4 does not; with the tie off, neither does."""
    model = decoder(tie_word_embeddings=True)
    torch.save(model.state_dict(), "a.pt")
    export(model, "embedding")
    twin("embedding", "head", without(model.state_dict(), "model.embed_tokens.weight"))
    twin("head", "untied", tie_word_embeddings=False)
    assert [loads(folder, model) for folder in ("embedding", "head", "untied")] == ["same", "same", "broken"]
    yield step("compare a.pt embedding", 0, "equivalent")
    yield step("compare a.pt head", [0, 1], says=["embed_tokens"])
    yield step("compare a.pt untied", 1, FAILS, says=["embed_tokens"], codes=["not-loaded"])


@case
def tie_flag_switched_on():
    """The export's config ties a head that was trained on its own, whether the head is then dropped or kept."""
    model = decoder()
    torch.save(model.state_dict(), "a.pt")
    export(model, "untied")
    twin("untied", "dropped", without(model.state_dict(), "lm_head.weight"), tie_word_embeddings=True)
    twin("untied", "contradicts", tie_word_embeddings=True)
    assert (loads("untied", model), loads("dropped", model)) == ("same", "other")
    yield passes("compare a.pt untied")
    yield step("compare a.pt dropped", 1, FAILS, says=["lm_head"])
    yield step("compare untied contradicts", 1, FAILS, says=["tie_word_embeddings"], codes=["tie-flag"])
    yield step("compare a.pt contradicts", 1, "broken", says=["tie_word_embeddings"], codes=["tie-flag"])


@case
def live_copy_exported_beside_an_average():
    """The export matches the live weights while the checkpoint holds an EMA: only the user can say that was meant."""
    live = decoder()
    ema = copy.deepcopy(live)
    for parameter in ema.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    torch.save({"model": live.state_dict(), "ema": ema.state_dict(), "step": 900}, "a.pt")
    export(live, "live")
    export(ema, "averaged")
    assert (loads("averaged", ema), loads("live", ema)) == ("same", "other")
    yield passes("compare a.pt averaged")
    yield step("compare a.pt live", 2, "error", says=[r"\bema\b", "--source-key"], codes=["weight-set"])
    yield passes("compare a.pt live --source-key model")
    yield step("compare a.pt live --source-key ema", 1, "different", codes=["swapped"])


@case
def live_copy_beside_an_averaged_model():
    """The average is PyTorch's AveragedModel, with its wrapper and its counter, and the export is one file."""
    live = Net()
    averaged = torch.optim.swa_utils.AveragedModel(live, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    for _ in range(3):
        for parameter in live.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
        averaged.update_parameters(live)
    torch.save({"state_dict": live.state_dict(), "ema_state_dict": averaged.state_dict(), "epoch": 7}, "a.pt")
    save_st(live.state_dict(), "live.safetensors")
    save_st(averaged.module.state_dict(), "averaged.safetensors")
    yield passes("compare a.pt averaged.safetensors")
    yield step(
        "compare a.pt live.safetensors", 2, "error", says=["ema_state_dict", "--source-key"], codes=["weight-set"]
    )
    yield passes("compare a.pt live.safetensors --source-key state_dict")


@case
def layer_missing_on_both_sides():
    """The weights match the checkpoint, but the export's config asks for a layer that neither has."""
    model = decoder()
    torch.save(model.state_dict(), "a.pt")
    export(model, "fits")
    export(model, "deeper", num_hidden_layers=3)
    assert (loads("fits", model), loads("deeper", model)) == ("same", "broken")
    yield passes("compare a.pt fits")
    yield step("compare a.pt deeper", 1, "broken", says=["layer"], codes=["not-loaded"])
    yield step("check deeper", 1, "broken", codes=["not-loaded"])


def resaved_without_buffers(model, auto, buffers, needed):
    """An older folder that stored buffers, what transformers saves of it, and that without one real weight."""
    folder = export(model, "old")
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict() | buffers, folder / "pytorch_model.bin")
    auto.from_pretrained("old").save_pretrained("new")
    saved = load_file("new/model.safetensors")
    assert not saved.keys() & buffers.keys()
    twin("new", "lost", without(saved, needed))
    assert [loads(name, model, auto) for name in ("old", "new", "lost")] == ["same", "same", "broken"]
    yield passes("compare old new", counts={"missing": 0})
    yield passes("compare new old", counts={"extra": 0})
    yield step("compare old lost", 1, FAILS, says=[re.escape(needed)], codes=["not-loaded"])


@case
def position_ids_dropped_on_saving():
    """BERT once stored `position_ids`; the loader rebuilds them, but not the position embeddings."""
    yield from resaved_without_buffers(
        encoder(),
        tf.AutoModel,
        {"embeddings.position_ids": torch.arange(16)[None]},
        "embeddings.position_embeddings.weight",
    )


@case
def inv_freq_dropped_on_saving():
    """Llama once stored the rotary frequencies in each layer; the loader works them out from the config."""
    model = decoder()
    buffers = {
        f"model.layers.{n}.self_attn.rotary_emb.inv_freq": model.model.rotary_emb.inv_freq.clone() for n in range(2)
    }
    yield from resaved_without_buffers(model, tf.AutoModelForCausalLM, buffers, "model.norm.weight")
