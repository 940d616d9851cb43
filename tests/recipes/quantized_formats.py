"""A census of what each library writes. Each export passes, and is decoded to what its own library makes of it."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from kit import case, edit_json, read_json, save_st, step
from quantized_kit import (
    FLAG,
    SAMPLES,
    auto_round,
    bitsandbytes,
    change,
    close,
    different,
    distance,
    gptqmodel,
    llmcompressor,
    load,
    mlx,
    name_experts_as_published,
    save_source,
    tiny,
    torchao,
    twin,
)
from quantized_scales import in_fp8

MODULE = "model.layers.0.self_attn.k_proj"


def stored(folder, module=MODULE):
    state = load_file(f"{folder}/model.safetensors")
    return {name.removeprefix(f"{module}."): value for name, value in state.items() if name.startswith(f"{module}.")}


def agrees(folder, values, tolerance="--rtol 1e-6", name=f"{MODULE}.weight"):
    save_st({name: values}, f"{folder}.safetensors")
    yield close(folder, never_says=["calibrated"])
    line = f"compare {folder} {folder}.safetensors --allow-missing * {tolerance}"
    yield step(line, 0, entries={name: {"status": ["equivalent", "close"]}})


def census(exports, decode, *tolerance):
    for folder, quantize in exports.items():
        quantize("source", folder, SAMPLES)
        yield from agrees(folder, decode(folder), *tolerance)


@case
def compressed_tensors():
    """Packed integers of each width and grouping, int8, FP8 by tensor, row and block, NVFP4, MXFP4 and MXFP8."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    def decode(folder):
        scheme = QuantizationScheme(
            **read_json(f"{folder}/config.json")["quantization_config"]["config_groups"]["group_0"]
        )
        parts = {key: it.float() if it.dtype == torch.bfloat16 else it for key, it in stored(folder).items()}
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]

    save_source(tiny())
    exports = {f"int{bits}": llmcompressor("W4A16", group_size=32, num_bits=bits) for bits in (2, 3, 4, 8)}
    exports |= {f"zeros{bits}": llmcompressor("W4A16_ASYM", group_size=32, num_bits=bits) for bits in (4, 5, 8)}
    exports["rows4"] = llmcompressor("W4A16", group_size=None, strategy="channel")
    exports["fp8-blocks"] = llmcompressor("FP8_BLOCK", block_structure=[16, 32])
    exports |= {name.lower(): llmcompressor(name) for name in ("W8A8", "FP8", "FP8_DYNAMIC", "MXFP4A16", "MXFP8A16")}
    yield from census(exports, decode)
    # The library decodes NVFP4 in bf16.
    yield from census({"nvfp4": llmcompressor("NVFP4")}, decode, "--rtol 0.012")


@torch.no_grad()
def by_its_layer(folder, module=MODULE, **how):
    """What the loaded layer makes of each unit vector."""
    layer = load(folder, **how).get_submodule(module)
    inputs = torch.eye(64, dtype=torch.float16)
    return (layer(inputs) - layer(0 * inputs)).T


@case
def gptq():
    """Each width, both conventions for zero points, one group to a row, AWQ's layout, and AutoRound's own config."""

    def decode(folder):
        method = read_json(f"{folder}/config.json")["quantization_config"]["quant_method"]
        plain = {
            "gptq": lambda: tf.GPTQConfig(4, backend="torch"),
            "awq": lambda: tf.AwqConfig(backend="torch_awq"),
            "auto-round": lambda: tf.AutoRoundConfig(backend="torch"),
        }
        return by_its_layer(folder, quantization_config=plain[method]())

    save_source(tiny(), torch.float16)
    exports = {f"int{bits}": auto_round("auto_gptq", bits=bits, group_size=32) for bits in (2, 3, 4, 8)}
    exports |= {f"zeros{bits}": auto_round("auto_gptq", bits=bits, group_size=32, sym=False) for bits in (3, 4)}
    exports["rows"] = auto_round("auto_gptq", bits=4, group_size=-1)
    exports["awq"] = auto_round("auto_awq", bits=4, group_size=32, sym=False)
    own = {MODULE: {"bits": 8}, "model.layers.0.mlp.up_proj": {"bits": 16}}
    exports["mixed"] = auto_round("auto_round", bits=4, group_size=32, layer_config=own)
    yield from census(exports, decode)
    gptqmodel("gptq", bits=4, group_size=32, sym=False, format="gptq_v2", desc_act=True, act_group_aware=False)(
        "source", "v2", SAMPLES
    )
    yield close("v2", says=["calibrated"])
    yield list(agrees("v2", decode("v2")))[1]


@case
def bitsandbytes_types():
    """NF4 and FP4, with quantised scales or stored as floats, and int8. Rows of 96 values end inside a block."""
    from bitsandbytes import functional

    def decode(folder):
        parts = stored(folder)
        if "SCB" in parts:
            return functional.int8_vectorwise_dequant(parts["weight"], parts["SCB"])
        weight = parts.pop("weight")
        return functional.dequantize_4bit(weight, functional.QuantState.from_dict(parts, "cpu"))

    save_source(tiny(hidden_size=96))
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    exports = {
        "nf4": bitsandbytes(**nf4),
        "double": bitsandbytes(**nf4, bnb_4bit_use_double_quant=True),
        "as-floats": bitsandbytes(**nf4, bnb_4bit_quant_storage="bfloat16"),
        "fp4": bitsandbytes(load_in_4bit=True),
        "int8": bitsandbytes(load_in_8bit=True),
    }
    yield from census(exports, decode)


@case
def mlx_modes():
    """Affine codes of each width, and the float modes. The embedding and the head are quantised too."""
    import mlx.core as mx

    def decode(folder):
        state, how = mx.load(f"{folder}/model.safetensors"), read_json(f"{folder}/config.json")["quantization"]
        parts = [state[name] for key in ("weight", "scales", "biases") if (name := f"{MODULE}.{key}") in state]
        parts = [part.astype(mx.float32) if part.dtype == mx.bfloat16 else part for part in parts]
        return torch.tensor(mx.dequantize(*parts, **how, dtype=mx.float32).tolist())

    save_source(tiny())
    exports = {f"int{bits}": mlx(q_bits=bits, q_group_size=32) for bits in (2, 3, 4, 5, 6, 8)}
    exports |= {mode: mlx(q_mode=mode, q_bits=None, q_group_size=None) for mode in ("mxfp4", "nvfp4", "mxfp8")}
    yield from census(exports, decode, "--atol 1e-7")


@case
def torchao_layouts():
    """int8, 4-bit groups that are held in int8, and FP8."""
    save_source(tiny())
    exports = {
        "int8": torchao(lambda ao: ao.Int8WeightOnlyConfig(version=2)),
        "dynamic": torchao(lambda ao: ao.Int8DynamicActivationInt8WeightConfig(version=2)),
        "int4": torchao(lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
        "fp8": torchao(lambda ao: ao.Float8WeightOnlyConfig()),
    }
    yield from census(exports, lambda folder: load(folder).get_submodule(MODULE).weight.dequantize(), "--rtol 0.012")


def release(state, folder, **settings):
    shutil.copytree("source", folder)
    save_st(state, f"{folder}/model.safetensors")
    edit_json(f"{folder}/config.json", lambda config: config.update(quantization_config=settings))


@case
def fp8_blocks():
    """DeepSeek's layout. No library writes it without a GPU, so transformers only reads it here."""
    save_source(tiny())
    state = load_file("source/model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state[name], state[f"{name}_scale_inv"], _ = in_fp8(state[name], (16, 32))
    release(state, "fp8", quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 32])
    model = load("fp8", quantization_config=tf.FineGrainedFP8Config(dequantize=True))
    yield from agrees("fp8", model.get_submodule(MODULE).weight, "")


@case
def mxfp4_experts():
    """The layout of gpt-oss, with codes from MLX's quantiser. Its experts are transposed in memory."""
    import mlx.core as mx

    save_source(tiny("gpt_oss", num_local_experts=2, num_experts_per_tok=1, intermediate_size=32))
    state = load_file("source/model.safetensors")
    for name in [name for name in state if ".experts." in name and name.endswith("_proj")]:
        weight = state.pop(name).mT
        words, scales = mx.quantize(mx.array(weight.float().tolist()), mode="mxfp4")
        state[f"{name}_scales"] = torch.tensor(scales.tolist(), dtype=torch.uint8)
        state[f"{name}_blocks"] = torch.tensor(words.view(mx.uint8).tolist(), dtype=torch.uint8).unflatten(-1, (-1, 16))
    release(state, "mxfp4", quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    name = "model.layers.0.mlp.experts.gate_up_proj"
    model = load("mxfp4", quantization_config=tf.Mxfp4Config(dequantize=True))
    yield from agrees("mxfp4", model.get_parameter(name), "", name)
    release(state | {f"{name}_scales": state[f"{name}_scales"] + 1}, "doubled", quant_method="mxfp4")
    yield different("doubled", entries={name: {"cause": "scaled"}})


@case
def offset_norms():
    """llm-compressor rounds Gemma's norms, whose weights it holds for a while with the 1 added."""
    save_source(tiny("gemma2"))
    llmcompressor("W8A8")("source", "export", SAMPLES)
    assert not stored("source", "model.norm")["weight"].equal(stored("export", "model.norm")["weight"])
    yield close("export")
    yield different(twin("larger", "export", change("model.norm", lambda norm, *_: norm + 0.05)))


@case
def other_families():
    """GPT-2 keeps its weights the other way round, and Mixtral has a router, and experts that are fused on loading."""
    save_source(tiny("gpt2", n_inner=128), torch.float16)
    exports = {"gpt2-nf4": bitsandbytes(load_in_4bit=True), "gpt2-gptq": auto_round("auto_gptq", bits=4, group_size=32)}
    for folder, quantize in exports.items():
        quantize("source", folder, SAMPLES)
        yield close(folder, "gpt2")
    # transformers cannot load the other: it initialises GPT-2's `weight`, which a GPTQ layer lacks.
    assert distance("gpt2-nf4") < 0.5
    Path("source").rename("gpt2")
    save_source(tiny("mixtral", num_local_experts=2, num_experts_per_tok=1))
    llmcompressor("W4A16", group_size=32, ignore=["lm_head", "re:.*gate$"])("source", "experts", SAMPLES)
    name_experts_as_published(shutil.copytree("experts", "published"))
    assert distance("published") < 0.5
    yield close("published")
    with pytest.raises((AssertionError, RuntimeError)):
        distance("experts")
    yield step(f"compare source experts {FLAG}", 1, "broken", says=["random start"])
