"""Quantise SmolLM2-135M-Instruct with each library, and print the manual's table of what samemodel makes of it.

Needs the libraries of tests/recipes/quantizers.txt. Files in the work folder are reused by later runs.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "recipes"))

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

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


#: Each fault is planted in the source, in a layer of its own.
SIZES = [0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2, 4]
SMALL_FAULTS = {
    "1.self_attn.q_proj": lambda weight, size: weight / (1 + size),
    "2.self_attn.o_proj": lambda weight, size: weight + size * weight.std() * torch.randn_like(weight),
    "3.mlp.gate_proj": lambda weight, size: weight.index_put(ONE, weight[ONE] + size * weight[ONE[0]].abs().max()),
}
ONE = torch.tensor(100), torch.tensor(200)
GROSS_FAULTS = {
    "0.self_attn.q_proj": lambda weight, _: weight.T,
    "1.mlp.down_proj": lambda weight, _: torch.randn_like(weight) * weight.std(),
    "2.mlp.gate_proj": lambda _, state: state["model.layers.2.mlp.up_proj.weight"],
    "3.self_attn.k_proj": lambda _, state: state["model.layers.2.self_attn.k_proj.weight"],
}


def write(work, layers):
    if not (work / "source").exists():
        load(SMOLLM, config=tf.AutoConfig.from_pretrained(SMOLLM, num_hidden_layers=layers)).save_pretrained(
            work / "source"
        )
        (work / "source/generation_config.json").unlink()
    ids = tf.AutoTokenizer.from_pretrained(SMOLLM)(TEXT.read_text()).input_ids
    samples = torch.tensor(ids[: SAMPLES * SAMPLE_LENGTH]).view(SAMPLES, -1)
    for name, quantize in RELEASES.items():
        if not (work / name).exists():
            quantize(work / "source", work / name, samples)


def planted(work, folder, faults, argument=None):
    if not (work / folder).exists():
        torch.manual_seed(0)
        state = load_file(work / "source/model.safetensors")
        changed = {f"model.layers.{module}.weight": fault for module, fault in faults.items()}
        changed = {name: fault(state[name].float(), argument or state) for name, fault in changed.items()}
        state |= {name: weight.bfloat16().contiguous().clone() for name, weight in changed.items()}
        save_file(state, shutil.copytree(work / "source", work / folder) / "model.safetensors", {"format": "pt"})
    return work / folder


def row(binary, work, name):
    """The table's cells, and whether the honest release passes and each gross fault fails."""

    def compare(source):
        command = [binary, "compare", source, work / name, "--allow-quantized", "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)

    def caught(source):
        """By layer, since a fault in one tensor may stop the recovery of scales that it shares."""
        failed = [entry["source"] for entry in compare(source)["entries"] if entry["status"] == "different"]
        return {it for it in SMALL_FAULTS | GROSS_FAULTS if any(f"layers.{it[0]}." in name for name in failed)}

    honest = compare(work / "source")
    ratios = [entry["quantized"]["snr_db"] for entry in honest["entries"] if entry.get("quantized")]
    if not honest["passed"]:
        return [name, next(it["message"] for it in honest["findings"] if it["severity"] == "error")], False
    least, open_faults = dict.fromkeys(SMALL_FAULTS, "none"), set(SMALL_FAULTS)
    for size in reversed(SIZES):
        open_faults &= caught(planted(work, f"planted-{size}", SMALL_FAULTS, size)) if open_faults else set()
        least |= dict.fromkeys(open_faults, f"{size * 100:g}%")
    is_right = caught(planted(work, "planted-gross", GROSS_FAULTS)) >= set(GROSS_FAULTS)
    return [name, f"{min(ratios):.0f} to {max(ratios):.0f}", *least.values()], is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--layers", type=int, default=30, help="keep only the first layers, at least 4")
    args = parser.parse_args()
    write(args.work, args.layers)
    rows = [row(args.binary, args.work, name) for name in RELEASES]
    for cells, is_right in rows:
        print("|", " | ".join(cells), "|" if is_right else "| WRONG")
    return not all(is_right for _, is_right in rows)


if __name__ == "__main__":
    sys.exit(main())
