"""Hold a samemodel binary to published models. Run by hand: it downloads 3 GB and writes 12 GB.

Needs the libraries of requirements/models.txt. Files in the work folder are reused by later runs.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import exports
import prepare
from gguf_conversions import gguf_bert, gguf_smollm
from hub_conversions import hub_conversions
from language_models import parity_onnx, parity_smollm
from prepare import BERT, GPT2, MINILM, T5, VIT, WHISPER, published
from quantized import quantized_onnx, quantized_smollm

Report = dict[str, Any]
# What was looked at, what was found, and what was expected.
Observation = tuple[str, object, object]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_RULES_FOR_THE_PORT = 16

# One model of each family, with the Auto class that saves its tokenizer or preprocessor.
FAMILIES = {
    GPT2: "AutoTokenizer",
    T5: "AutoTokenizer",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "AutoTokenizer",
    SMOLLM: "AutoTokenizer",
    WHISPER: "AutoProcessor",
    BERT: "AutoTokenizer",
    VIT: "ViTImageProcessorPil",
    MINILM: "SentenceTransformer",
}
PUBLISHED = [
    *FAMILIES,
    "google/flan-t5-small",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
]


@dataclass
class Trial:
    binary: Path
    work: Path

    def report(self, *args: str | Path) -> Report:
        done = subprocess.run([self.binary, *args, "--json"], stdout=subprocess.PIPE, check=False)
        report: Report = json.loads(done.stdout)
        return report


def failing(report: Report) -> list[tuple[str, str]]:
    passing = ("identical", "equivalent", "ignored")
    return [(e["status"], e["source"] or e["export"]) for e in report["entries"] if e["status"] not in passing]


def alarms(report: Report, *severities: str) -> list[str]:
    return [finding["message"] for finding in report["findings"] if finding["severity"] in severities]


def one_flipped_bit(report: Report, name: str, index: tuple[int, int]) -> Iterator[Observation]:
    yield "verdict", report["verdict"], "different"
    yield "failing tensors", failing(report), [("different", name)]
    stats = [entry["stats"] for entry in report["entries"] if entry["status"] == "different"]
    yield "count and place", [(s["mismatched"], tuple(s["first_index"])) for s in stats], [(1, index)]


def gpt2(trial: Trial) -> Iterator[Observation]:
    source = prepare.state_dict(trial.work, GPT2)
    report = trial.report("compare", source, published(GPT2) / "model.safetensors")
    yield "verdict", report["verdict"], "equivalent"
    yield "ignored", report["counts"]["ignored"], 12


def gpt2_bit(trial: Trial) -> Iterator[Observation]:
    source = prepare.gpt2_with_flipped_bit(trial.work)
    report = trial.report("compare", source, published(GPT2) / "model.safetensors")
    yield from one_flipped_bit(report, *prepare.GPT2_FLIP)


def large_bit(trial: Trial) -> Iterator[Observation]:
    folder = prepare.large_pair(trial.work)
    yield "over 4 GiB", (folder / "flipped.pt").stat().st_size > 4 << 30, True
    report = trial.report("compare", folder / "flipped.pt", folder / "large.safetensors")
    yield from one_flipped_bit(report, *prepare.LARGE_FLIP)


def t5(trial: Trial) -> Iterator[Observation]:
    report = trial.report("compare", prepare.state_dict(trial.work, T5), published(T5) / "model.safetensors")
    yield "failing tensors", failing(report), []


def port(trial: Trial) -> Iterator[Observation]:
    compare = ("compare", prepare.state_dict(trial.work, GPT2), prepare.gpt2_port(trial.work))
    with tempfile.TemporaryDirectory() as scratch:
        rules = Path(scratch, "rules.toml")
        yield "verdict without rules", trial.report(*compare, "--write-rules", rules)["verdict"], "different"
        count = len(tomllib.loads(rules.read_text())["rule"]) if rules.exists() else 0
        yield f"{count} rules are few enough", 0 < count <= MOST_RULES_FOR_THE_PORT, True
        yield "verdict with rules", trial.report(*compare, "--rules", rules)["verdict"], "equivalent"


def sound(trial: Trial) -> Iterator[Observation]:
    for repo in PUBLISHED:
        report = trial.report("check", published(repo))
        yield repo, (report["verdict"], alarms(report, "error")), ("sound", [])


def saved_again(trial: Trial) -> Iterator[Observation]:
    for repo, processor in FAMILIES.items():
        report = trial.report("compare", published(repo), prepare.saved_again(trial.work, repo, processor))
        # Saving loses the stage of this tokenizer that splits digits.
        expected = (False, [True]) if repo == SMOLLM else (True, [])
        yield repo, (report["passed"], ["x =  1234" in it for it in alarms(report, "error")]), expected


def onnx_weights(trial: Trial) -> Iterator[Observation]:
    for repo in exports.STEMS:
        for exporter in exports.EXPORTERS:
            path = exports.export(trial.work, repo, exporter)
            masks = ("--ignore", "transformer.h.*.attn.bias") if repo == exports.DISTILGPT2 else ()
            report = trial.report("compare", published(repo), path, *masks)
            yield path.name, (report["verdict"], alarms(report, "error", "warning")), ("equivalent", [])
            report = trial.report("check", path)
            yield f"check {path.name}", (report["verdict"], alarms(report, "error", "warning")), ("sound", [])


def onnx_on_the_hub(trial: Trial) -> Iterator[Observation]:
    pair = "hf://sentence-transformers/all-MiniLM-L6-v2", "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    report = trial.report("compare", *pair, "--ignore", "pooler.*")
    yield "verdict", report["verdict"], "equivalent"
    yield "compared", report["counts"]["compared"], 102
    yield "transposed", sum("transpose" in entry["via"] for entry in report["entries"]), 36


def parity(trial: Trial) -> Iterator[Observation]:
    for repo in exports.STEMS:
        recording = exports.recording(trial.work, repo)
        models = [exports.export(trial.work, repo, exporter) for exporter in exports.EXPORTERS]
        pairs = [*((recording, model) for model in models), models]
        for (reference, model), engine in itertools.product(pairs, ["onnxruntime", "embedded"]):
            report = trial.report("parity", reference, model, "--engine", engine)
            found = report["passed"], alarms(report, "error", "warning")
            yield f"{reference.name} and {model.name} on {engine}", found, (True, [])


CHECKS: dict[str, Callable[[Trial], Iterator[Observation]]] = {
    check.__name__.replace("_", "-"): check
    for check in (gpt2, gpt2_bit, large_bit, t5, port, sound, saved_again, onnx_weights, onnx_on_the_hub, parity)
} | {"hub-conversions": hub_conversions, "gguf-smollm": gguf_smollm, "gguf-bert": gguf_bert}
CHECKS |= {"quantized-smollm": quantized_smollm, "quantized-onnx": quantized_onnx}
CHECKS |= {"parity-smollm": parity_smollm, "parity-onnx": parity_onnx}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("work", type=Path, help="the folder for the files that are made")
    parser.add_argument("checks", nargs="*", help=f"some of {', '.join(CHECKS)}; default all")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"no check is named {', '.join(sorted(unknown))}")
    trial = Trial(args.binary.resolve(), args.work)
    failures = 0
    for name in args.checks or CHECKS:
        for subject, found, expected in CHECKS[name](trial):
            if found == expected:
                print(f"ok    {name}: {subject}", flush=True)
            else:
                print(f"FAIL  {name}: {subject} is {found}, expected {expected}", flush=True)
                failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
