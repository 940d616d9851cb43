"""Runs the manual's commands as they are written. A comment after each states its verdict, or its exit status."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_type_hints

import pytest
from tiny_models import save_gguf, save_llama

from samples import BOTH, CARD_AND_CONFIG, CASES, files_of

ROOT = Path(__file__).resolve().parents[1]
QUICKSTART = ROOT / "examples/quickstart"
LLAMA = CASES / "gguf-converted/llama"
SPLITS = CASES / "gguf-converted/splits/split"
BLOCKS = CASES / "quantized-blocks/casts-beside"
SCALES = CASES / "quantized-scales"
FOLDED = CASES / "onnx-weights/folded-batch-norm"
RECORDED = CASES / "parity/outputs-match-recording"
GIVEN = CASES / "parity/given-inputs"
SHARDED = CASES / "distributed/any-sharding"
TRAINER = ROOT / "tests/resume/trainer.py"
EXITS = {"identical": 0, "equivalent": 0, "close": 0, "sound": 0, "different": 1, "broken": 1, "error": 2}


def receipt(path, binary):
    subprocess.run([binary, "check", "release", "--receipt", path], cwd=path.parent, check=True, capture_output=True)


def language_model(path, _):
    """A folder, and beside it a GGUF file under each name that the manual has for one."""
    model = save_llama(path)
    for name in ("model-Q8_0.gguf", "my-llama-Q8_0.gguf"):
        save_gguf(model, path, path.with_name(name), "Q8_0")


ANSWERS = '{"id": "q0", "label": "cat"}\n'
PAIR = {name: QUICKSTART / name for name in ("checkpoint.pt", "model.safetensors", "faulty.safetensors")}
RELEASE = {"release": LLAMA / "hf"}
ONNX = {"checkpoint.pt": FOLDED / "a.pt", "model.onnx": FOLDED / "dynamo.onnx"}
QUANTIZED = {"my-model/model.safetensors": BLOCKS / "a.safetensors", "model-Q4_K_M.gguf": BLOCKS / "mixed.gguf"}
RESUME = {"train.py": TRAINER}
RELOAD = {
    "final/answers.jsonl": ANSWERS,
    "saved.jsonl": ANSWERS,
    "predict.py": "import shutil, sys\nshutil.copy(sys.argv[1] + '/answers.jsonl', sys.argv[2])\n",
}


@dataclass
class Page:
    """The commands of a page run in order, in one folder."""

    #: How many of them run, so that a new one is noticed.
    commands: int = 0
    #: Each is a path to copy, a text, or a function that writes it.
    files: dict = field(default_factory=dict)
    #: The files of each repository on the Hub.
    repositories: dict = field(default_factory=dict)
    #: Files that stand in for the page's, for the commands that start with the key.
    instead: dict = field(default_factory=dict)


ON_THE_HUB = CARD_AND_CONFIG | {"pytorch_model.bin": BOTH / "pytorch_model.bin"}
CONVERSION = {"model.safetensors": BOTH / "model.safetensors"}
PAGES = {
    "README.md": Page(
        11,
        {"examples/quickstart": QUICKSTART, "my-llama": language_model, "checkpoint-500": LLAMA / "hf"}
        | RELEASE
        | ONNX
        | QUANTIZED
        | RESUME
        | RELOAD,
        {"owner/name": files_of(LLAMA / "hf")},
        {
            "samemodel parity": {
                "recording.safetensors": RECORDED / "recording.safetensors",
                "model.onnx": RECORDED / "dynamo.onnx",
            }
        },
    ),
    "docs/check.md": Page(2, RELEASE),
    "docs/clusters.md": Page(3, RELEASE | {"checkpoint": LLAMA / "hf"}),
    "docs/compare.md": Page(3, PAIR | {it: CASES / "adapters/lora-merge" / it for it in ("base", "merged", "adapter")}),
    "docs/distributed.md": Page(
        1, {"run/step-2000": SHARDED / "rows", "export/model.safetensors": SHARDED / "b.safetensors"}
    ),
    "docs/gguf.md": Page(
        4,
        {"my-model": LLAMA / "hf", "my-model-BF16.gguf": LLAMA / "good.gguf"}
        | {split.name.replace("m-", "my-model-"): split for split in SPLITS.glob("m-*.gguf")},
        {
            "owner/model": {"model.safetensors": BLOCKS / "a.safetensors"},
            "owner/model-GGUF": {"model-Q4_K_M.gguf": BLOCKS / "mixed.gguf", "model-BF16.gguf": LLAMA / "good.gguf"},
        },
    ),
    "docs/convert.md": Page(2, {"checkpoint-500": CASES / "zero/stage-3/run"}),
    "docs/hub.md": Page(4, {"checkpoint.pt": BOTH / "pytorch_model.bin"}, {"owner/name": ON_THE_HUB}),
    "docs/onnx.md": Page(3, ONNX),
    "docs/parity.md": Page(
        4,
        {
            "my-model": language_model,
            "recording.safetensors": RECORDED / "recording.safetensors",
            "model.onnx": RECORDED / "dynamo.onnx",
            "old.onnx": GIVEN / "plain.onnx",
            "new.onnx": GIVEN / "clipped.onnx",
            "batch.npz": GIVEN / "bare.npz",
        },
    ),
    "docs/quantized.md": Page(
        3,
        QUANTIZED
        | {
            "checkpoint.pt": SCALES / "onnx-dynamic/a.pt",
            "my-model-bf16/model.safetensors": SCALES / "fp8/a.safetensors",
            "my-model-fp8/model.safetensors": SCALES / "fp8/b.safetensors",
        },
        {"owner/name": {"onnx/model_quantized.onnx": SCALES / "onnx-dynamic/plain-dynamo.onnx"}},
    ),
    "docs/receipts.md": Page(
        4,
        {
            "checkpoint.pt": BOTH / "pytorch_model.bin",
            "release/model.safetensors": BOTH / "model.safetensors",
            "receipt.json": receipt,
        },
        {"owner/name": {"pytorch_model.bin": BOTH / "pytorch_model.bin"}},
    ),
    "docs/reload.md": Page(1, RELOAD),
    "docs/resume.md": Page(1, RESUME),
    "docs/rules.md": Page(
        2,
        {
            "source.pt": CASES / "rules/rules-are-discovered/a.pt",
            "port.safetensors": CASES / "rules/rules-are-discovered/b.safetensors",
        },
    ),
    "docs/web.md": Page(1, PAIR),
}

S3 = "s3/test_s3_locations.py::"
#: Commands that need a server, a bucket or a scheduler, each with the test that covers it.
ONLY_PARSED = {
    "samemodel serve": "web/test_serve_api.py::test_a_job_gives_the_commands_report",
    "samemodel compare s3://runs/8-ranks s3://runs/64-ranks": (
        S3 + "test_a_distributed_checkpoint_gives_the_same_entries_as_on_disk"
    ),
    "samemodel check s3://runs/step-2000": S3 + "test_a_damaged_checkpoint_is_broken",
    "samemodel compare s3://runs/step-9000 s3://releases/model --allow-cast "
    '--part "$part/16" --json > "/parts/$part.json"': (
        S3 + "test_parts_give_the_entries_of_one_run_and_are_tied_to_the_objects"
    ),
    'samemodel compare /shared/run/step-9000 /shared/release --allow-cast --part "$SLURM_ARRAY_TASK_ID/16" '
    '--json > "part-$SLURM_ARRAY_JOB_ID-$SLURM_ARRAY_TASK_ID.json"': (
        "parts/test_merge.py::test_a_part_is_no_verdict_on_the_model"
    ),
    "samemodel merge part-$job-*.json --html report.html": "parts/test_merge.py::test_merge_has_gates_of_its_own",
}


def commands_of(page):
    """Each command in a code block, with the comment after it."""
    for block in re.findall(r"^ *```\w*\n(.*?)^ *```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL):
        for line in block.replace("\\\n", " ").replace("cargo run --", "samemodel").splitlines():
            code, _, comment = " ".join(line.split()).partition(" # ")
            # A command may be the quoted argument of another, such as sbatch.
            if found := re.search(r'(?<=")samemodel [a-z-][^"]*|(?<![\w/.-])samemodel [a-z-].*', code):
                yield found[0], comment


MANUAL = {
    page: list(commands_of(page)) for page in ["README.md", *sorted(f"docs/{it.name}" for it in ROOT.glob("docs/*.md"))]
}


def lay_out(files, folder, binary):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if callable(content):
            content(path, binary)
        elif isinstance(content, str):
            path.write_text(content)
        else:
            (shutil.copytree if content.is_dir() else shutil.copyfile)(content, path)


def stated(comment):
    """The verdict, if the comment starts with one, and the exit status."""
    found = re.match(rf"({'|'.join(EXITS)})\b|exit (\d)\b", comment)
    assert found, f"The comment {comment!r} should start with a verdict or an exit status."
    return found[1], EXITS[found[1]] if found[1] else int(found[2])


@pytest.mark.parametrize("name", MANUAL)
def test_commands_give_what_the_page_states(binary, hub, tmp_path, name):
    page, folder, tools = PAGES.get(name, Page()), tmp_path / "work", tmp_path / "bin"
    commands = [(command, comment) for command, comment in MANUAL[name] if command not in ONLY_PARSED]
    assert len(commands) == page.commands, f"Tell PAGES or ONLY_PARSED about the commands of {name}."
    lay_out(page.files, folder, binary)
    for repository, files in page.repositories.items():
        hub.add(repository, files)
    programs = {"samemodel": binary, "python": sys.executable}
    lay_out({it: f'#!/bin/sh\nexec {shlex.quote(str(path))} "$@"\n' for it, path in programs.items()}, tools, binary)
    for program in programs:
        (tools / program).chmod(0o755)
    environment = hub.environment(tmp_path / "home", PATH=f"{tools}{os.pathsep}{os.environ['PATH']}", NO_COLOR="1")

    for command, comment in commands:
        verdict, status = stated(comment)
        if command.startswith("samemodel pr "):
            repository = hub.add("owner/name", ON_THE_HUB)
            for _ in range(3):
                repository.pull_request(CONVERSION)
        for start, files in page.instead.items():
            lay_out(files if command.startswith(start) else {}, folder, binary)
        done = subprocess.run(["sh", "-c", command], cwd=folder, env=environment, capture_output=True, text=True)
        redirect = re.search(r" > (\S+)$", command)
        report = (folder / redirect[1]).read_text() if redirect else done.stdout
        assert done.returncode == status, f"{command}\n{report}{done.stderr}"
        if verdict:
            # As text, Markdown or JSON.
            said = rf'^{verdict}:|found: \*\*{verdict}\*\*|"verdict": ?"{verdict}"'
            assert re.search(said, report, re.MULTILINE), f"{command}\n{report}"


@pytest.mark.parametrize("command", ONLY_PARSED)
def test_a_command_that_cannot_run_here_parses_and_is_covered(binary, tmp_path, command):
    assert any(command == shown for commands in MANUAL.values() for shown, _ in commands)
    file, test = ONLY_PARSED[command].split("::")
    assert f"def {test}(" in (ROOT / "tests" / file).read_text()

    # Each model becomes a local path that is not there, so a command that parses gets as far as looking for it.
    line = re.sub(r"\$\w+", "1", command.partition(" > ")[0])
    words = [re.sub(r"^(s3:/)?/", "absent/", word) for word in shlex.split(line)[1:]]
    is_server = words[0] == "serve"
    done = subprocess.run([binary, *words, *["--help"] * is_server], cwd=tmp_path, capture_output=True, text=True)
    if is_server:
        assert done.returncode == 0, done.stderr
    else:
        assert done.returncode == 2
        assert re.search(r"(absent/|part-1-)\S* does not exist", done.stdout + done.stderr), done


def test_every_page_that_the_test_knows_exists():
    assert PAGES.keys() <= MANUAL.keys()


OPTIONS = runpy.run_path(str(ROOT / "python/samemodel/_options.py"))
#: A Python report has methods for these, and a function its docstring.
RENDERINGS = {"--json", "--markdown", "--all", "--help"}
#: The flags that are parameters of the function itself.
PARAMETERS = {
    "compare": {"--part"},
    "parity": {"--inputs"},
    "reload": {"--model", "--expect"},
    "resume": {"--from", "--steps", "--stop-after"},
}
#: export_onnx has no command. It hands its options to these.
STEPS_OF_EXPORT = ("compare", "parity")


def flags_of(binary, command):
    text = subprocess.check_output([binary, command, "--help"], text=True)
    return set(re.findall(r"^ {2}(?:-\w, | {4})(--[a-z-]+)", text, re.MULTILINE))


@pytest.mark.parametrize("name", [name for name in OPTIONS if name.endswith("Options")])
def test_pythons_keywords_are_the_commands_flags(binary, name):
    command = name.removesuffix("Options").lower()
    keywords = {"--" + keyword.rstrip("_").replace("_", "-") for keyword in get_type_hints(OPTIONS[name])}
    if command == "export":
        assert keywords <= {flag for step in STEPS_OF_EXPORT for flag in flags_of(binary, step)}
    else:
        assert keywords | PARAMETERS.get(command, set()) == flags_of(binary, command) - RENDERINGS
