"""Quantised releases with one fault each. The real loader fails on each, or gets outputs further from the source's."""

import shutil

import torch
from safetensors.torch import load_file

from kit import case, copy_of, differs, edit_json, save_st, step
from quantized_kit import (
    FLAG,
    SAMPLES,
    auto_round,
    bitsandbytes,
    broken,
    change,
    close,
    different,
    exchange,
    llmcompressor,
    lose,
    mlx,
    nibbles,
    save_source,
    setting,
    tiny,
    torchao,
    twin,
    unsettled,
)

GATE, UP, DOWN = (f"model.layers.0.mlp.{role}_proj.weight" for role in ("gate", "up", "down"))


def weights_setting(**changes):
    return lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)


@case
def packed_tensors():
    """Layers that are exchanged, given each other's scales, or lost; and the report without the flag."""
    save_source(tiny())
    llmcompressor("W4A16", group_size=32)("source", "export", SAMPLES)
    first_line = r"\Aerror +The export is quantised \(compressed-tensors, weights in i4\).*--allow-quantized"
    yield step("compare source export", 1, "different", prints=[first_line], entries={UP: differs("quantized")})
    yield step("check export", 0, "sound", never_says=["not checked"])
    yield step(f"compare export {copy_of('export')}", 0, "identical")
    yield step(f"compare source export/model.safetensors {FLAG}", 2, "error", says=["give its folder"])
    crossed = twin("crossed", "export", exchange("gate_proj", "up_proj"))
    yield different(crossed, entries=dict.fromkeys((GATE, UP), differs("swapped")))
    scales = twin("scales", "export", exchange("gate_proj", "up_proj", "weight_scale"))
    yield different(scales, counts={"different": 2})
    yield from broken(twin("no-scales", "export", lose("up_proj.weight_scale")), "no weight_scale")
    yield from broken(twin("no-layer", "export", lose("up_proj")), "LlamaForCausalLM needs", "up_proj")


@case
def packed_config():
    """The tensors are right, and the config tells the loader something else of them."""
    save_source(tiny(tie_word_embeddings=True))
    llmcompressor("W4A16", group_size=32, ignore=["lm_head", "re:.*down_proj"])("source", "export", SAMPLES)
    yield close("export", entries={DOWN: {"status": "identical"}})
    faults = {
        "bits": (weights_setting(num_bits=8), "of 8 bits"),
        "group": (weights_setting(group_size=16), "groups, where the config"),
        "asymmetric": (weights_setting(symmetric=False), "no weight_zero_point"),
        "short": (setting(ignore=["lm_head"]), "down_proj.*not stored as codes"),
        "tied": (setting(ignore=["re:.*down_proj"]), "lm_head.*not stored as codes"),
        "long": (setting(ignore=["lm_head", "re:.*(down|up)_proj"]), "up_proj.*unquantised"),
    }
    for name, (edit, says) in faults.items():
        yield from broken(twin(name, "export", config=edit), says)


@case
def undeclared_scales():
    """Without its quantization_config, transformers casts FP8 codes and drops their scales."""
    save_source(tiny())
    llmcompressor("FP8_DYNAMIC")("source", "export", SAMPLES)
    silent = twin("silent", "export", config=lambda config: config.pop("quantization_config"))
    yield from broken(silent, "without a quantization_config")


@case
def gptq_zero_points():
    """Each zero point is stored less one unless the config says gptq_v2. Old releases gave each layer a bias."""
    save_source(tiny(), torch.float16)
    auto_round("auto_gptq", bits=4, group_size=32, sym=False)("source", "export", SAMPLES)
    other = twin("v2", "export", config=setting(checkpoint_format="gptq_v2"))
    yield different(other, entries={UP: differs("shifted")}, says=["zero points"])
    yield from broken(twin("bits", "export", config=setting(bits=8)), "of 8 bits")
    in_floats = load_file("source/model.safetensors")[UP]
    floats = twin("floats", "export", lambda state: (lose("up_proj")(state), state.update({UP: in_floats})))
    yield from broken(floats, "up_proj.*not stored as codes")
    state = load_file(shutil.copytree("export", "biased") + "/model.safetensors")
    save_st(state | {UP.replace("weight", "bias"): torch.zeros(64).half()}, "biased/model.safetensors")
    yield close("biased")


@case
def awq_order():
    """The layout interleaves the eight codes of a word, and one projection has them in plain order."""
    save_source(tiny(), torch.float16)
    auto_round("auto_awq", bits=4, group_size=32, sym=False)("source", "export", SAMPLES)
    plain = change("down_proj.qweight", lambda words, *_: nibbles(words, lambda it: it[..., [0, 4, 1, 5, 2, 6, 3, 7]]))
    yield different(twin("plain", "export", plain), entries={DOWN: differs()})
    yield from broken(twin("group", "export", config=setting(group_size=64)), "groups, where the config")


@case
def other_libraries():
    """The scales of bitsandbytes, MLX and torchao are exchanged or lost, and torchao's metadata is lost."""
    save_source(tiny())
    nf4 = bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    libraries = {
        "nf4": (nf4, r"\.absmax", "nested_absmax"),
        "int8": (bitsandbytes(load_in_8bit=True), "SCB", "SCB"),
        "mlx": (mlx(q_bits=4, q_group_size=32), "scales", "biases"),
        "torchao": (torchao(lambda ao: ao.Int8WeightOnlyConfig(version=2)), "_weight_scale", "_weight_zero_point"),
    }
    for name, (quantize, scales, part) in libraries.items():
        quantize("source", name, SAMPLES)
        yield different(twin(f"{name}-scales", name, exchange("gate_proj", "up_proj", scales)), counts={"different": 2})
        yield from broken(twin(f"{name}-lost", name, lose(f"up_proj.*{part}")), part)
    shutil.copytree("torchao", "undescribed")
    save_st(load_file("torchao/model.safetensors"), "undescribed/model.safetensors")
    yield from broken("undescribed", "metadata")


@case
def not_understood():
    """An unknown method, or a known one with rotations, is neither a pass nor a difference. A true copy passes."""
    save_source(tiny())
    llmcompressor("W4A16", group_size=32)("source", "unknown", SAMPLES)
    shutil.copytree("unknown", "rotated")
    edit_json("unknown/config.json", setting(quant_method="pickbook"))
    edit_json("rotated/config.json", setting(transform_config={"config_groups": {"R1": {"type": "hadamard"}}}))
    yield unsettled("unknown", "pickbook")
    yield step("check unknown", 2, "error", says=["pickbook"])
    yield step(f"compare unknown {copy_of('unknown')}", 0, "identical")
    yield unsettled("rotated", "rotated")
