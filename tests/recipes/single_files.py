"""The single files of diffusion models and their LoRAs, held against what diffusers makes of them."""

import copy
import itertools
import json
import types

import diffusers
import peft
import torch
from diffusers.loaders import single_file_utils
from safetensors import safe_open
from safetensors.torch import load_file

from family_kit import only_honest_rules_pass, renamed
from kit import FAILS, both_ways, case, differs, passes, prefixed, save_st, step, write_json
from loader_kit import export, shaken

WIDTH = 6
LORA_HEADER = "lora_adapter_metadata"
KINDS = list(enumerate(["resnets", "attentions"]))
LDM_NAMES = [
    (r"^time_embedding\.linear_1", "time_embed.0"),
    (r"^time_embedding\.linear_2", "time_embed.2"),
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"(resnets\.\d)\.norm1", r"\1.in_layers.0"),
    (r"(resnets\.\d)\.conv1", r"\1.in_layers.2"),
    (r"(resnets\.\d)\.norm2", r"\1.out_layers.0"),
    (r"(resnets\.\d)\.conv2", r"\1.out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    (r"^add_embedding\.linear_1", "label_emb.0.0"),
    (r"^add_embedding\.linear_2", "label_emb.0.2"),
    (r"^mid_block\.resnets\.0", "middle_block.0"),
    (r"^mid_block\.attentions\.0", "middle_block.1"),
    (r"^mid_block\.resnets\.1", "middle_block.2"),
    ("^", "model.diffusion_model."),
]


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=WIDTH,
        num_attention_heads=1,
        joint_attention_dim=5,
        pooled_projection_dim=3,
        axes_dims_rope=(2, 2, 2),
        guidance_embeds=True,
    )
    return shaken(model)


def flux_agrees(one, other):
    image, text, pooled, *ids = (torch.randn(shape) for shape in [(1, 4, 4), (1, 3, 5), (1, 3), (4, 3), (3, 3)])
    outputs = (
        model.eval()(image, text, pooled, torch.tensor([0.5]), *ids, torch.ones(1)).sample for model in (one, other)
    )
    return torch.allclose(*outputs, atol=1e-5)


def flux_original():
    """Random weights under the names and shapes of Flux's single file, for `flux()`."""
    linear = {
        "img_in": (WIDTH, 4),
        "txt_in": (WIDTH, 5),
        "time_in.in_layer": (WIDTH, 256),
        "time_in.out_layer": (WIDTH, WIDTH),
        "guidance_in.in_layer": (WIDTH, 256),
        "guidance_in.out_layer": (WIDTH, WIDTH),
        "vector_in.in_layer": (WIDTH, 3),
        "vector_in.out_layer": (WIDTH, WIDTH),
        "final_layer.linear": (4, WIDTH),
        "final_layer.adaLN_modulation.1": (2 * WIDTH, WIDTH),
        "single_blocks.0.modulation.lin": (3 * WIDTH, WIDTH),
        "single_blocks.0.linear1": (7 * WIDTH, WIDTH),
        "single_blocks.0.linear2": (WIDTH, 5 * WIDTH),
    }
    block = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    for side in ("img", "txt"):
        linear |= prefixed({name: (a * WIDTH, b * WIDTH) for name, (a, b) in block.items()}, f"double_blocks.0.{side}_")
    state = {}
    for name, shape in linear.items():
        state |= {f"{name}.weight": 0.3 * torch.randn(shape), f"{name}.bias": 0.3 * torch.randn(shape[0])}
    for owner in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        state |= {f"{owner}.norm.{part}_norm.scale": 1 + 0.3 * torch.randn(WIDTH) for part in ("query", "key")}
    return state


def from_flux_original(state):
    """diffusers' own converter, with `WIDTH` in place of the full model's width, which it has built in."""
    convert = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers
    constants = tuple(WIDTH if value == 3072 else value for value in convert.__code__.co_consts)
    return types.FunctionType(convert.__code__.replace(co_consts=constants), convert.__globals__)(dict(state))


def unet_and_single_file():
    model = diffusers.UNet2DConditionModel(
        sample_size=4,
        in_channels=2,
        out_channels=2,
        block_out_channels=(2,),
        layers_per_block=1,
        norm_num_groups=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=3,
        attention_head_dim=1,
        transformer_layers_per_block=2,
    )
    return model, ldm_unet(shaken(model))


def ldm_unet(model):
    """The UNet as latent diffusion names it, which numbers the layers of all blocks in one run."""
    names, inputs, outputs = [], itertools.count(1), itertools.count()
    for at, block in enumerate(model.down_blocks):
        for layer, number in zip(range(len(block.resnets)), inputs, strict=False):
            names += [
                (rf"^down_blocks\.{at}\.{kind}\.{layer}", f"input_blocks.{number}.{place}") for place, kind in KINDS
            ]
        names.append((rf"^down_blocks\.{at}\.downsamplers\.0\.conv", f"input_blocks.{next(inputs)}.0.op"))
    for at, block in enumerate(model.up_blocks):
        for layer, number in zip(range(len(block.resnets)), outputs, strict=False):
            names += [
                (rf"^up_blocks\.{at}\.{kind}\.{layer}", f"output_blocks.{number}.{place}") for place, kind in KINDS
            ]
        names.append(
            (rf"^up_blocks\.{at}\.upsamplers\.0", f"output_blocks.{number}.{1 + hasattr(block, 'attentions')}")
        )
    state = renamed(model.state_dict(), *LDM_NAMES[:-1], *names, LDM_NAMES[-1])
    assert equal_states(from_ldm(state, model), model.state_dict())
    return state


def from_ldm(state, model, **options):
    return single_file_utils.convert_ldm_unet_checkpoint(dict(state), model.config, **options)


def equal_states(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


@case
def flux_single_file():
    """The halves of Flux's last modulation must change places in its diffusers folder: a plain copy is the fault."""
    model, state = flux(), flux_original()
    save_st(state, "flux.safetensors")
    converted = from_flux_original(state)
    copied = {f"norm_out.linear.{part}": state[f"final_layer.adaLN_modulation.1.{part}"] for part in ("weight", "bias")}
    for folder, weights in (("honest", converted), ("copied", converted | copied)):
        model.load_state_dict(weights)
        export(model, folder)
    assert not flux_agrees(*(type(model).from_pretrained(folder) for folder in ("honest", "copied")))
    blamed = {"norm_out.linear.weight": differs()}
    yield from both_ways("flux.safetensors", "honest", 0, "equivalent", counts={"missing": 0, "extra": 0})
    yield from both_ways("flux.safetensors", "copied", 1, "different", counts={"different": 2}, entries=blamed)
    save_st(prefixed(state, "model.diffusion_model."), "prefixed.safetensors")
    yield passes("compare prefixed.safetensors honest")
    # Without a loader on either side, only rules can pair the names.
    files = (f"{folder}/diffusion_pytorch_model.safetensors" for folder in ("honest", "copied"))
    yield from only_honest_rules_pass("flux.safetensors", *files, "norm_out.linear.weight")


@case
def lora_alpha_in_metadata():
    """A diffusers LoRA keeps its alpha in the header: equal tensors with that lost or changed are another adapter."""
    base = flux()
    tuned = copy.deepcopy(base)
    tuned.add_adapter(peft.LoraConfig(r=2, lora_alpha=8, target_modules=["to_q", "to_v"], init_lora_weights=False))
    tuned.save_lora_adapter(".", weight_name="source.safetensors")
    with safe_open("source.safetensors", "pt") as file:
        settings = json.loads(file.metadata()[LORA_HEADER])
    respelled = {"target_modules": settings["target_modules"][::-1], "peft_version": "0.21.0"}
    headers = {
        "respelled": dict(reversed(settings.items())) | respelled,
        "lost": None,
        "halved": settings | {"lora_alpha": 4},
        "unit": settings | {"lora_alpha": 2},
    }
    for name, header in headers.items():
        metadata = header and {"format": "pt", LORA_HEADER: json.dumps(header)}
        save_st(load_file("source.safetensors"), f"{name}.safetensors", metadata)

    def loaded(name):
        model = copy.deepcopy(base)
        model.load_lora_adapter(".", weight_name=f"{name}.safetensors", prefix=None)
        return model

    for source, other in (("source", "respelled"), ("unit", "lost")):
        assert flux_agrees(loaded(source), loaded(other))
        yield passes(f"compare {source}.safetensors {other}.safetensors")
    for other in ("lost", "halved"):
        assert not flux_agrees(loaded("source"), loaded(other))
        yield step(f"compare source.safetensors {other}.safetensors", 1, "different", says=["alpha"])


@case
def dotless_ema_keys():
    """Stable Diffusion names its averaged weights without dots. A file of those passes, one of the live does not."""
    model, live = unet_and_single_file()
    averaged = {name: value + 0.01 * torch.randn_like(value) for name, value in live.items()}
    counters = {"decay": torch.tensor(0.9999), "num_updates": torch.tensor(500, dtype=torch.int32)}
    state = live | prefixed(renamed(averaged, (r"^model\.|\.", "")) | counters, "model_ema.")
    assert equal_states(from_ldm(state, model, extract_ema=True), from_ldm(averaged, model))
    assert equal_states(from_ldm(state, model), model.state_dict())
    last = "model.diffusion_model.out.2.weight"
    files = {"full": state, "averaged": averaged, "live": live, "mixed": averaged | {last: live[last]}}
    for name, weights in files.items():
        save_st(weights, f"{name}.safetensors")
    yield passes("compare full.safetensors averaged.safetensors", says=["model_ema"])
    yield step("compare full.safetensors live.safetensors", 2, "error", says=["model_ema", "--source-key"])
    yield step("compare full.safetensors mixed.safetensors", 1, "different", counts={"different": 1})


@case
def v_prediction_lost():
    """A single file marks v-prediction with an empty `v_pred` tensor, and its folder needs a scheduler that agrees."""
    model, state = unet_and_single_file()
    save_st(state | {"v_pred": torch.empty(0)}, "velocity.safetensors")
    save_st(state, "unmarked.safetensors")
    write_json("names.json", dict(zip(state, prefixed(model.state_dict(), "unet."), strict=True)))
    samples = []
    for folder, kind in (("velocity", "v_prediction"), ("epsilon", "epsilon")):
        export(diffusers.DDPMPipeline(model, diffusers.DDIMScheduler(prediction_type=kind, clip_sample=False)), folder)
        scheduler = diffusers.DiffusionPipeline.from_pretrained(folder).scheduler
        scheduler.set_timesteps(4)
        samples.append(scheduler.step(torch.ones(4), 500, torch.ones(4)).prev_sample)
    assert not torch.allclose(*samples, atol=1e-5)
    yield step("compare unmarked.safetensors epsilon --rules names.json", 0, "equivalent")
    yield step("compare velocity epsilon", 1, "different", says=["prediction_type"])
    yield step("compare velocity.safetensors unmarked.safetensors", 1, "different", says=["v_pred"])
    yield step("compare velocity.safetensors velocity --rules names.json", 0, "equivalent")
    yield step("compare velocity.safetensors epsilon --rules names.json", 1, FAILS, says=["prediction_type|epsilon"])
