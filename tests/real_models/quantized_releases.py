"""Quantise SmolLM2-135M-Instruct with each library, and print the manual's table of what samemodel makes of it.

Needs the libraries of tests/recipes/quantizers.txt. Files in the work folder are reused by later runs.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "recipes"))

import torch
import transformers as tf

from quantized_kit import auto_round, bitsandbytes, gptqmodel, llmcompressor, load, mlx, torchao

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).resolve().parents[2] / "LICENSE-APACHE"
SAMPLES, SAMPLE_LENGTH = 8, 128
FOUR_BITS = {"bits": 4, "group_size": 64}

RELEASES = {
    "llmcompressor GPTQ, int4": llmcompressor("W4A16", ["gptq"], group_size=64),
    "llmcompressor SmoothQuant and GPTQ, int8": llmcompressor("W8A8", ["smoothquant", "gptq"]),
    "GPTQModel GPTQ, int4 with g_idx": gptqmodel("gptq", **FOUR_BITS, desc_act=True, act_group_aware=False),
    "GPTQModel AWQ, int4": gptqmodel("awq", **FOUR_BITS, sym=False),
    "llmcompressor SmoothQuant, int8": llmcompressor("W8A8", ["smoothquant"]),
    "AutoRound, int4": auto_round("auto_round", iters=50, **FOUR_BITS),
    "compressed-tensors int4": llmcompressor("W4A16", group_size=64),
    "compressed-tensors int4, MSE observer": llmcompressor("W4A16", group_size=64, observer="mse"),
    "compressed-tensors int8": llmcompressor("W8A8"),
    "compressed-tensors FP8": llmcompressor("FP8_DYNAMIC"),
    "compressed-tensors NVFP4": llmcompressor("NVFP4A16"),
    "compressed-tensors MXFP4": llmcompressor("MXFP4A16"),
    "GPTQ layout, int4": auto_round("auto_gptq", **FOUR_BITS),
    "AWQ layout, int4": auto_round("auto_awq", **FOUR_BITS, sym=False),
    "bitsandbytes NF4, double": bitsandbytes(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bitsandbytes FP4": bitsandbytes(load_in_4bit=True),
    "bitsandbytes int8": bitsandbytes(load_in_8bit=True),
    "MLX 4-bit": mlx(q_bits=4, q_group_size=64),
    "torchao int8": torchao(lambda ao: ao.Int8WeightOnlyConfig(version=2)),
}


def write(work, layers, model=SMOLLM):
    if not (work / "source").exists():
        config = tf.AutoConfig.from_pretrained(model, num_hidden_layers=layers)
        load(model, config=config).save_pretrained(work / "source")
        (work / "source/generation_config.json").unlink()
    ids = tf.AutoTokenizer.from_pretrained(model)(TEXT.read_text()).input_ids
    samples = torch.tensor(ids[: SAMPLES * SAMPLE_LENGTH]).view(SAMPLES, -1)
    for name, quantize in RELEASES.items():
        if not (work / name).exists():
            yield name, lambda: quantize(work / "source", work / name, samples)
