"""Published models in quantised forms. llama.cpp's llama-quantize and llama-imatrix must be on PATH."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import prepare
from gguf_conversions import SMOLLM, converted

FLAG = "--allow-quantized"
TEXT = Path(__file__).resolve().parents[2] / "LICENSE-APACHE"
MIXES = [("Q8_0", False), ("Q4_K_M", False), ("Q4_K_M", True), ("Q4_0", True), ("IQ1_S", True)]


def quantized(work, mix, is_weighted):
    def run(*command):
        subprocess.run(command, check=True, capture_output=True)

    def weigh(path):
        run("llama-imatrix", "-m", converted(work, SMOLLM, "bf16"), "-f", TEXT, "--chunks", "2", "-o", path)

    def write(path):
        options = ["--imatrix", prepare.once(work / "smollm-importance.gguf", weigh)] if is_weighted else []
        run("llama-quantize", *options, converted(work, SMOLLM, "bf16"), path, mix)

    return prepare.once(work / f"smollm-{mix}{'-weighted' * is_weighted}.gguf", write)


def plant_faults(path):
    """Edits the stored blocks in place, and returns the tensors that it changed."""
    import gguf

    reader = gguf.GGUFReader(path, "r+")
    data = {tensor.name: tensor.data for tensor in reader.tensors}
    size = {tensor.name: gguf.GGML_QUANT_SIZES[tensor.tensor_type][1] for tensor in reader.tensors}
    data["blk.17.ffn_down.weight"][300] = 0
    data["blk.12.ffn_down.weight"][7, : size["blk.12.ffn_down.weight"]] = 0
    misplaced = data["blk.20.ffn_down.weight"][:, : size["blk.20.ffn_down.weight"]]
    misplaced[40] = misplaced[41]
    keys = data["blk.4.attn_k.weight"]
    keys[:] = keys.reshape(3, 32, 2, -1).swapaxes(1, 2).reshape(keys.shape).copy()
    one, other = data["blk.8.attn_q.weight"], data["blk.9.attn_q.weight"]
    one[:], other[:] = other.copy(), one.copy()
    # Every type that these narrow rows fall back to starts its blocks with an f16 scale.
    scales = data["blk.2.ffn_up.weight"].view("float16").reshape(-1, size["blk.2.ffn_up.weight"] // 2)
    scales[:, 0] *= 1.1
    reader.data.flush()
    return {
        "blk.17.ffn_down.weight": "zeroed",
        "blk.12.ffn_down.weight": "zeroed",
        "blk.20.ffn_down.weight": "few-elements",
        "blk.4.attn_k.weight": "reordered",
        "blk.8.attn_q.weight": "swapped",
        "blk.9.attn_q.weight": "swapped",
        "blk.2.ffn_up.weight": "scaled",
    }


def quantized_smollm(trial):
    source = prepare.published(SMOLLM)
    for mix, is_weighted in MIXES:
        export = quantized(trial.work, mix, is_weighted)
        report = trial.report("compare", source, export, FLAG, "--strict")
        yield export.name, (report["verdict"], report["passed"], report["counts"]["close"]), ("close", True, 211)
        with tempfile.TemporaryDirectory(dir=trial.work) as scratch:
            faulty = shutil.copy(export, scratch)
            causes = plant_faults(faulty)
            entries = trial.report("compare", source, faulty, FLAG)["entries"]
        failed = {entry["export"]: entry.get("cause") for entry in entries if entry["status"] == "different"}
        yield f"planted in {export.name}", failed, causes


def quantized_onnx(trial):
    pair = "hf://sentence-transformers/all-MiniLM-L6-v2", "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
    report = trial.report("compare", *pair, FLAG, "--ignore", "pooler.*")
    yield "verdict", (report["verdict"], report["counts"]["compared"], report["counts"]["close"]), ("close", 102, 39)
    report = trial.report("compare", pair[1].replace("_quantized", ""), pair[1], FLAG)
    yield "from the float graph", (report["verdict"], report["counts"]["close"]), ("close", 39)
