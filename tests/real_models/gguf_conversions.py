"""Published models through llama.cpp's converter. LLAMA_CPP names the folder that holds convert_hf_to_gguf.py."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import prepare

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"


def converted(work, repo, kind):
    def write(path):
        if "LLAMA_CPP" not in os.environ:
            sys.exit(__doc__)
        script = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
        command = [sys.executable, script, prepare.published(repo), "--outtype", kind, "--outfile", path]
        subprocess.run(command, check=True)

    return prepare.once(work / f"{repo.split('/')[1]}-{kind}.gguf", write)


def plant_faults(path):
    """Edits the file in place, and returns the tensors that it changed."""
    import gguf

    reader = gguf.GGUFReader(path, "r+")
    data = {tensor.name: tensor.data for tensor in reader.tensors}
    data["blk.17.ffn_down.weight"][300, 1000] ^= 1
    keys = data["blk.4.attn_k.weight"]
    keys[:] = keys.reshape(3, 32, 2, -1).swapaxes(1, 2).reshape(keys.shape).copy()
    one, other = data["blk.8.attn_q.weight"], data["blk.9.attn_q.weight"]
    one[:], other[:] = other.copy(), one.copy()
    for key, value in {"llama.rope.freq_base": 10000, "tokenizer.ggml.eos_token_id": 0}.items():
        reader.fields[key].parts[-1][0] = value
    merges = reader.fields["tokenizer.ggml.merges"]
    merges.parts[merges.data[40000]][-1] ^= 1
    reader.data.flush()
    return {
        "blk.17.ffn_down.weight": "few-elements",
        "blk.4.attn_k.weight": "reordered",
        "blk.8.attn_q.weight": "swapped",
        "blk.9.attn_q.weight": "swapped",
    }


def gguf_smollm(trial):
    source, export = prepare.published(SMOLLM), converted(trial.work, SMOLLM, "bf16")
    for pair in ((source, export), (export, source)):
        report = trial.report("compare", *pair, "--strict")
        found = report["verdict"], report["passed"], report["counts"]["compared"]
        yield f"from {pair[0].name}", found, ("equivalent", True, 272)
    yield "check", trial.report("check", export, "--strict")["passed"], True
    with tempfile.TemporaryDirectory(dir=trial.work) as scratch:
        faulty = shutil.copy(export, scratch)
        causes = plant_faults(faulty)
        report = trial.report("compare", source, faulty)
    failed = {entry["export"]: entry.get("cause") for entry in report["entries"] if entry["status"] != "equivalent"}
    yield "planted in tensors", failed, causes
    errors = " ".join(finding["message"] for finding in report["findings"] if finding["severity"] == "error")
    for words in ("`permute` step was left out", "rope_theta", "eos_token_id", "merge 40001"):
        yield f"says {words}", words in errors, True


def gguf_bert(trial):
    flags = "--allow-missing", "*pooler.*", "--allow-missing", "cls.*", "--strict"
    report = trial.report("compare", prepare.published(BERT), converted(trial.work, BERT, "f32"), *flags)
    yield "verdict", (report["verdict"], report["passed"]), ("equivalent", True)
