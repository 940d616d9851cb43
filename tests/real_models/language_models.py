"""`parity` of published language models. llama.cpp's programs must be on PATH."""

import shutil
import sys
import tempfile
from pathlib import Path

import prepare
from gguf_conversions import SMOLLM, converted
from quantized import quantized

sys.path += [str(Path(__file__).resolve().parents[1] / it) for it in ("language", "recipes")]

DISTILGPT2 = "distilbert/distilgpt2"
STAGES = "prompt", "tokens", "logits", "stops"


def setting(key, change):
    def edit(keys, _):
        keys[key] = change(keys.get(key))

    return edit


def unpermuted(_, data):
    for name in (name for name in data if "attn_q" in name or "attn_k" in name):
        data[name] = data[name].reshape(-1, 32, 2, data[name].shape[-1]).swapaxes(1, 2).reshape(data[name].shape)


def layers_exchanged(_, data):
    for name in [name for name in data if name.startswith("blk.8.")]:
        other = name.replace("8", "9")
        data[name], data[other] = data[other], data[name]


def doubled_bos(keys, _):
    """Every prompt starts with that token already."""
    keys["tokenizer.ggml.add_bos_token"] = True


FAULTS = {
    "rope base": (setting("llama.rope.freq_base", lambda _: 10_000.0), "logits"),
    "norm epsilon": (setting("llama.attention.layer_norm_rms_epsilon", lambda _: 1e-3), "logits"),
    "q and k not permuted": (unpermuted, "logits"),
    "two layers exchanged": (layers_exchanged, "logits"),
    "pre-tokenizer": (setting("tokenizer.ggml.pre", lambda _: "llama-bpe"), "tokens"),
    "BOS doubled": (doubled_bos, "tokens"),
    "chat template": (setting("tokenizer.chat_template", lambda it: it.replace("SmolLM", "Assistant")), "prompt"),
    "end token": (setting("tokenizer.ggml.eos_token_id", lambda _: 0), "stops"),
}


def plant(honest, fault, path):
    """Quantised rows are moved as they are stored."""
    import gguf

    from gguf_kit import finish

    reader, writer = gguf.GGUFReader(honest), gguf.GGUFWriter(path, "llama")
    fields = {key: it for key, it in reader.fields.items() if not key.startswith(("GGUF.", "general.architecture"))}
    keys = {key: it.contents() for key, it in fields.items()}
    data = {it.name: it.data for it in reader.tensors}
    kinds = {it.name: it.tensor_type.name for it in reader.tensors}
    fault(keys, data)
    if fault is layers_exchanged:
        fault(keys, kinds)
    for key, value in keys.items():
        writer.add_key_value(key, value, *fields[key].types)
    for name, values in data.items():
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[kinds[name]])
    finish(writer)
    return path


def first_stage(report):
    failed = {entry["source"].partition(".")[0] for entry in report["entries"] if entry["status"] == "different"}
    return next((stage for stage in STAGES if stage in failed), report["verdict"])


def parity_smollm(trial):
    source = prepare.published(SMOLLM)
    for honest in (
        converted(trial.work, SMOLLM, "bf16"),
        *(quantized(trial.work, it, False) for it in ("Q8_0", "Q4_K_M")),
    ):
        report = trial.report("parity", source, honest)
        overall = next(it["message"] for it in report["findings"] if it["code"] == "distance")
        yield f"{honest.name}: {overall}", report["passed"], True
        for name, (fault, stage) in FAULTS.items():
            with tempfile.TemporaryDirectory(dir=trial.work) as scratch:
                report = trial.report("parity", source, plant(honest, fault, Path(scratch, "faulty.gguf")))
            yield f"{honest.name} with the fault {name}", first_stage(report), stage


def parity_onnx(trial):
    def write(folder):
        from tiny_models import save_decoder

        shutil.copytree(prepare.published(DISTILGPT2), folder, ignore=shutil.ignore_patterns("*.safetensors"))
        save_decoder(prepare.load(DISTILGPT2), folder / "model.onnx")

    cached = prepare.once(trial.work / "distilgpt2-with-cache", write) / "model.onnx"
    pairs = {
        prepare.published(prepare.MINILM): "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
        prepare.published(DISTILGPT2): cached,
    }
    for source, export in pairs.items():
        report = trial.report("parity", source, export)
        yield str(export), [it["message"] for it in report["findings"] if it["severity"] == "error"], []
