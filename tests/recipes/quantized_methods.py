"""Calibrated methods, repacks from one layout to another, and adapters on a quantised base."""

import fnmatch
import shutil
import tomllib
from pathlib import Path

import peft
import torch
import transformers as tf
from safetensors.torch import load_file

from kit import case, differs, edit_json, equivalent, save_st, step
from quantized_kit import (
    FLAG,
    PROBE,
    SAMPLES,
    auto_round,
    bitsandbytes,
    change,
    close,
    different,
    distance,
    exchange,
    gptqmodel,
    llmcompressor,
    load,
    name_experts_as_published,
    nibbles,
    save_source,
    setting,
    tiny,
    twin,
    unsettled,
)

TABLE = Path(__file__).resolve().parents[2] / "crates/samemodel-core/data/quantizers.toml"
NORM = "model.layers.0.post_attention_layernorm.weight"
UP = "model.layers.0.mlp.up_proj.weight"


def unfolded(pattern):
    return change(pattern, lambda _, name, __: load_file("source/model.safetensors")[name])


def one_channel_times(factor):
    return lambda norm, *_: norm * torch.ones_like(norm).index_fill(0, norm.argmax(), factor)


@case
def gptq():
    """GPTQ spreads each rounding error over later columns, in the order of g_idx."""
    save_source(tiny(), torch.float16)
    gptqmodel("gptq", bits=4, group_size=32, desc_act=True, act_group_aware=False)("source", "export", SAMPLES)
    yield close("export", says=["calibrated"])
    sorted_groups = change("up_proj.g_idx", lambda groups, *_: groups.sort().values)
    yield different(twin("unordered", "export", sorted_groups), entries={UP: differs()})
    yield different(twin("crossed", "export", exchange("gate_proj", "up_proj")), entries={UP: differs("swapped")})
    yield different(twin("scales", "export", exchange("gate_proj", "up_proj", "scales")), entries={UP: differs()})
    edit_json(shutil.copytree("export", "in-order") + "/config.json", setting(desc_act=False))
    yield step("check in-order", 1, "broken", says=["desc_act"])


@case
def awq():
    """AWQ multiplies columns, and divides the norm or the projection before them. Both ends need the same scales."""
    save_source(tiny(outliers=True, num_key_value_heads=2, attention_bias=True), torch.float16)
    gptqmodel("awq", bits=4, group_size=32, sym=False)("source", "export", SAMPLES)
    yield close("export", says=["recovered"], entries={NORM: equivalent("smooth"), UP: {"via": ["smooth"]}})
    yield different(twin("unfolded", "export", unfolded("post_attention_layernorm")), entries={UP: differs()})
    yield different(twin("channel", "export", change(NORM, one_channel_times(4))), entries={NORM: differs()})
    doubled = change("up_proj.scales", lambda scales, *_: 2 * scales)
    yield different(twin("doubled", "export", doubled), entries={UP: differs()})


@case
def smoothquant():
    """SmoothQuant moves the large channels of the norms into the projections."""
    save_source(tiny(outliers=True))
    llmcompressor("W8A8", ["smoothquant"])("source", "export", SAMPLES)
    yield close("export", says=["recovered"], entries={NORM: equivalent("smooth")})
    yield different(twin("unfolded", "export", unfolded("post_attention_layernorm")), entries={UP: differs()})
    norms = exchange("input_layernorm", "post_attention_layernorm")
    yield different(twin("norms", "export", norms), entries={NORM: differs()})


def smooth(state, family):
    """Move random scales along each link of the table."""
    for link in family["links"]:
        for name in [name for name in state if name.endswith(f".{link['from']}.weight")]:
            parent, offset = name.removesuffix(f"{link['from']}.weight"), family.get("norm_offset", 0)
            matches = lambda other, to: fnmatch.fnmatch(other.removesuffix(".weight"), parent + to)  # noqa: B023, E731
            readers = [other for other in state if any(matches(other, to) for to in link["to"])]
            scales = 2 ** torch.empty(state[readers[0]].shape[-1]).uniform_(-1, 1)
            rows = torch.cat([torch.ones_like(scales)] * (link.get("parts", 1) - 1) + [scales])
            state |= {reader: state[reader] * scales for reader in readers}
            is_norm = state[name].dim() == 1
            state[name] = (state[name] + offset) / rows - offset if is_norm else state[name] / rows[:, None]
            if (bias := name.replace(".weight", ".bias")) in state:
                state[bias] = state[bias] / rows


def smoothed(model_type, family, folder, **more):
    """Saves a source and its smoothed copy, which must compute the same."""
    model = tiny(model_type, num_key_value_heads=2, **more)
    model.save_pretrained(folder)
    state = load_file(f"{folder}/model.safetensors")
    smooth(state, family)
    save_st(state, shutil.copytree(folder, f"{folder}-smoothed") + "/model.safetensors")
    with torch.no_grad():
        torch.testing.assert_close(load(f"{folder}-smoothed")(PROBE).logits, model(PROBE).logits, atol=1e-4, rtol=0)


@case
def families():
    """Scales on every link of the table leave each class's outputs alone, and are recovered for each family."""
    experts = {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    for family in tomllib.loads(TABLE.read_text())["family"]:
        for name in family["model_types"]:
            has_experts = "moe" in name or name == "mixtral"
            smoothed(name, family, name, **experts | {"shared_expert_intermediate_size": 32} if has_experts else {})
            if name == family["model_types"][0]:
                for folder in (name, f"{name}-smoothed"):
                    save_source(load(folder), folder=folder)
                llmcompressor("W8A8", ignore=["lm_head", "re:.*gate$"])(f"{name}-smoothed", f"{name}-int8", SAMPLES)
                name_experts_as_published(f"{name}-int8")
                yield close(f"{name}-int8", name, says=["recovered"])
            else:
                shutil.rmtree(name)
            shutil.rmtree(f"{name}-smoothed")


@case
def beyond_weights():
    """Scales in the norms of a model whose links are not known, and rotations, leave no verdict."""
    llama = tomllib.loads(TABLE.read_text())["family"][0]
    smoothed("helium", llama, "source")
    save_source(load("source"))
    llmcompressor("W8A8")("source-smoothed", "export", SAMPLES)
    shutil.rmtree("source-smoothed")
    yield unsettled("export", "model_type")

    save_source(model := tiny(), folder="llama")
    state, turn = model.float().state_dict(), torch.linalg.qr(torch.randn(64, 64)).Q
    for norm, readers in {
        "input_layernorm": "q_ k_ v_",
        "post_attention": "gate_ up_",
        "model.norm": "lm_head",
    }.items():
        weight = next(value for name, value in state.items() if norm in name)
        for value in (value for name, value in state.items() if any(reader in name for reader in readers.split())):
            value.copy_(value * weight @ turn)
        weight.fill_(1)
    for name, value in state.items():
        value.copy_(
            value @ turn if "embed" in name else turn.T @ value if "o_proj" in name or "down" in name else value
        )
    save_source(model, folder="turned")
    llmcompressor("W8A16", group_size=32)("turned", "rotated", SAMPLES)
    shutil.rmtree("turned")
    assert distance("rotated", "llama") < 0.1
    yield step(f"compare llama rotated {FLAG}", 2, "error", says=["rotated", "parity"])


@case
def repack():
    """One library writes the same codes in the GPTQ and the AWQ layout. That loses nothing, and needs no flag."""
    save_source(tiny(), torch.float16)
    for layout in ("gptq", "awq"):
        auto_round(f"auto_{layout}", bits=4, group_size=32, sym=False)("source", layout, SAMPLES)
    yield step("compare gptq awq", 0, "equivalent", says=["both were decoded"])
    less_one = change("up_proj.qzeros", lambda words, *_: nibbles(words, lambda zeros: zeros - 1))
    yield step(
        f"compare gptq {twin('less-one', 'awq', less_one)} {FLAG}", 1, "different", entries={UP: differs("shifted")}
    )


@case
def adapter_on_nf4():
    """PEFT merges into an NF4 base by quantising again, or into the floats that it was decoded to."""
    save_source(tiny())
    bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4")("source", "base", SAMPLES)
    model = peft.get_peft_model(load("base"), peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False))
    model.save_pretrained("adapter")
    Path("adapter/README.md").unlink()
    model.merge_and_unload().save_pretrained("merged", save_original_format=False)
    floats = load("base").dequantize(torch.bfloat16)
    floats.config = tf.AutoConfig.from_pretrained("source")
    peft.PeftModel.from_pretrained(floats, "adapter").merge_and_unload().save_pretrained(
        "floats", save_original_format=False
    )
    shutil.rmtree("source")
    for folder in ("merged", "floats"):
        Path(folder, "generation_config.json").unlink()
    yield step(f"compare base merged --adapter adapter {FLAG}", 0, "close", entries={UP: {"via": ["adapter"]}})
    yield step("compare base floats --adapter adapter", 0, "equivalent", entries={UP: equivalent("adapter")})
    yield step("compare base floats", 1, "different", counts={"different": 1})
    shutil.copytree("base", "unmerged")
    yield step(f"compare base unmerged --adapter adapter {FLAG}", 1, "different", says=["adapter not applied"])
