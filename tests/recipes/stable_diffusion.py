"""Whole pipelines of Stable Diffusion against their single files, which diffusers' own converters confirm."""

import diffusers
import torch
import transformers as tf
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file

from family_kit import renamed
from kit import both_ways, case, passes, prefixed, save_st, step
from loader_kit import edit, shaken, twin
from single_files import equal_states, ldm_unet

VAE_NAMES = [
    ("conv_norm_out", "norm_out"),
    ("conv_shortcut", "nin_shortcut"),
    (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
    (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
    (r"up_blocks\.0\.resnets", "up.1.block"),
    (r"up_blocks\.0\.upsamplers\.0", "up.1.upsample"),
    (r"up_blocks\.1\.resnets", "up.0.block"),
    (r"mid_block\.resnets\.0", "mid.block_1"),
    (r"mid_block\.resnets\.1", "mid.block_2"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    ("group_norm", "norm"),
    (r"to_out\.0", "proj_out"),
    (r"\.to_", "."),
    ("^", "first_stage_model."),
]
OPEN_CLIP_NAMES = [
    (r"^text_model\.", ""),
    (r"embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"^embeddings\.", ""),
    ("final_layer_norm", "ln_final"),
    (r"encoder\.layers", "transformer.resblocks"),
    ("layer_norm", "ln_"),
    ("fc1", "c_fc"),
    ("fc2", "c_proj"),
    ("self_attn", "attn"),
]
SCHEDULE = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "num_train_timesteps": 20}


def unet(down, layers, **more):
    kinds = {"down_block_types": [f"{it}DownBlock2D" for it in down]}
    kinds["up_block_types"] = [f"{it}UpBlock2D" for it in reversed(down)]
    sizes = {"sample_size": 4, "block_out_channels": (2, 4), "norm_num_groups": 1, "attention_head_dim": 1}
    return shaken(
        diffusers.UNet2DConditionModel(**kinds, **sizes, layers_per_block=layers, cross_attention_dim=4, **more)
    )


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = shaken(diffusers.AutoencoderKL(**blocks, block_out_channels=(2, 4), norm_num_groups=1))
    state = renamed(model.state_dict(), *VAE_NAMES)
    state |= {name: it[..., None, None] for name, it in state.items() if it.ndim == 2}
    assert equal_states(single_file_utils.convert_ldm_vae_checkpoint(dict(state), model.config), model.state_dict())
    return model, state


def text_encoder(cls):
    sizes = {"hidden_size": 4, "projection_dim": 4, "intermediate_size": 6, "max_position_embeddings": 5}
    tokens = {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2}
    return shaken(cls(tf.CLIPTextConfig(**sizes, **tokens, num_hidden_layers=1, num_attention_heads=2)))


def is_read_as(converted, model):
    bare = (r"^text_model\.", "")
    return equal_states(renamed(converted, bare), renamed(model.state_dict(), bare))


def clip(prefix):
    model = text_encoder(tf.CLIPTextModel)
    state = prefixed(model.state_dict(), f"{prefix}text_model.")
    assert is_read_as(single_file_utils.convert_ldm_clip_checkpoint(state), model)
    return model, state | {f"{prefix}text_model.embeddings.position_ids": torch.arange(5)[None]}


def open_clip(cls, prefix):
    model = text_encoder(cls)
    state = renamed(model.state_dict(), *OPEN_CLIP_NAMES)
    for kind in ("weight", "bias"):
        parts = [state.pop(f"transformer.resblocks.0.attn.{part}_proj.{kind}") for part in "qkv"]
        state[f"transformer.resblocks.0.attn.in_proj_{kind}"] = torch.cat(parts)
    state["text_projection"] = state.pop("text_projection.weight", torch.randn(4, 4)).T
    state = prefixed(state | {"logit_scale": torch.tensor(4.6)}, prefix)
    assert is_read_as(single_file_utils.convert_open_clip_checkpoint(model, state, prefix), model)
    return model, state


def stable_diffusion(folder, denoiser, encoder):
    """Saves the pipeline, and gives its single file."""
    (autoencoder, of_vae), scheduler = vae(), diffusers.DDIMScheduler(**SCHEDULE, steps_offset=1, clip_sample=False)
    parts = autoencoder, encoder[0], None, denoiser, scheduler, None, None
    diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(folder)
    schedule = {"betas": scheduler.betas.half(), "alphas_cumprod": scheduler.alphas_cumprod.half()}
    return ldm_unet(denoiser) | of_vae | encoder[1] | schedule | {"model_ema.decay": torch.tensor(0.9999)}


def with_exchanged(state, one, other):
    return state | {one: state[other], other: state[one]}


@case
def version_1():
    """The single file pairs with its folder either way. Blocks in the wrong order fail, as does another schedule."""
    state = stable_diffusion("folder", unet(["CrossAttn", ""], 2), clip("cond_stage_model.transformer."))
    save_st(state, "single.safetensors")
    yield from both_ways("single.safetensors", "folder", 0, "equivalent", counts={"missing": 0, "extra": 0})
    yield passes("compare single.safetensors folder/unet --source-key model.diffusion_model")
    blocks = (f"model.diffusion_model.input_blocks.{number}.0.in_layers.2.weight" for number in (1, 2))
    save_st(with_exchanged(state, *blocks), "exchanged.safetensors")
    yield from both_ways("exchanged.safetensors", "folder", 1, "different", counts={"different": 2})
    edit(twin("folder", "linear") / "scheduler/scheduler_config.json", beta_schedule="linear")
    assert not torch.allclose(
        diffusers.DDIMScheduler.from_pretrained("linear/scheduler").betas.half(), state["betas"], rtol=0.1
    )
    yield from both_ways("single.safetensors", "linear", 1, "different", codes=["setting"], says=["betas"])


@case
def version_2():
    """OpenCLIP joins the queries, keys and values, and its projection is not read."""
    encoder = open_clip(tf.CLIPTextModel, "cond_stage_model.model.")
    state = stable_diffusion("folder", unet(["", ""], 1, use_linear_projection=True), encoder)
    torch.save({"state_dict": state, "global_step": 7}, "single.ckpt")
    yield passes("compare single.ckpt folder", counts={"missing": 0, "extra": 0})
    path = "folder/text_encoder/model.safetensors"
    stored = {name: it.clone() for name, it in load_file(path).items()}
    query, key = (next(name for name in stored if name.endswith(f"{part}_proj.weight")) for part in "qk")
    save_st(with_exchanged(stored, query, key), "exchanged.safetensors")
    yield {"overwrite": path, "with": "exchanged.safetensors"}
    yield step("compare single.ckpt folder", 1, "different", counts={"different": 2})


@case
def xl():
    """SDXL has two text encoders. The second one's projection is square, and stored transposed."""
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 2,
        "projection_class_embeddings_input_dim": 16,
    }
    denoiser, (autoencoder, of_vae) = unet(["", "CrossAttn"], 1, **added), vae()
    first, of_first = clip("conditioner.embedders.0.transformer.")
    second, of_second = open_clip(tf.CLIPTextModelWithProjection, "conditioner.embedders.1.model.")
    parts = autoencoder, first, second, None, None, denoiser, diffusers.EulerDiscreteScheduler(**SCHEDULE)
    diffusers.StableDiffusionXLPipeline(*parts).save_pretrained("folder")
    state = ldm_unet(denoiser) | of_vae | of_first | of_second
    save_st(state, "single.safetensors")
    yield from both_ways("single.safetensors", "folder", 0, "equivalent", counts={"missing": 0, "extra": 0})
    projection = "conditioner.embedders.1.model.text_projection"
    save_st(state | {projection: state[projection].T}, "unturned.safetensors")
    yield from both_ways("unturned.safetensors", "folder", 1, "different", counts={"different": 1})


@case
def unet_of_an_old_release():
    """The pipeline raises the sample size of a UNet from before diffusers 0.9, so that version is a setting."""
    stable_diffusion("new", unet(["", ""], 1, mid_block_type=None), clip("cond_stage_model.transformer."))
    edit(twin("new", "old") / "unet/config.json", _diffusers_version="0.6.0")
    loaded = {it: diffusers.StableDiffusionPipeline.from_pretrained(it, tokenizer=None) for it in ("new", "old")}
    assert [it.unet.config.sample_size for it in loaded.values()] == [4, 64]
    edit(twin("new", "raised") / "unet/config.json", sample_size=64)
    yield step("compare new old", 1, "different", says=["sample_size is 4 in the source and 64"])
    yield passes("compare old raised")
