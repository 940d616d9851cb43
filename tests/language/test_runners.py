"""Each runner for real, on tiny models. Needs llama.cpp's llama-server on PATH."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import peft
import pytest
import torch
import transformers as tf
from tiny_models import TEMPLATE, save_decoder, save_encoder, save_encoder_graph

import samemodel


def test_the_cost_of_quantisation_is_told_apart_and_can_be_bounded(parity, llama, binary, tmp_path):
    export = llama.gguf(kind="Q4_0")
    report = parity(llama.folder, export, "--receipt", tmp_path / "receipt.json")
    assert (report["exit"], report["verdict"]) == (0, "close"), report["said"]
    means = {it["part"]: it["mean"] for it in report["distances"] if it["case"] == "text"}
    assert means["weights"] > 20 * means["rest"]
    assert subprocess.run([binary, "verify", tmp_path / "receipt.json", export]).returncode == 0
    bounded = samemodel.parity(llama.folder, export, max_kl=means["weights"] / 2)
    assert [it.code for it in bounded.findings if it.severity == "error"] == ["quantization-cost"]


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        ({}, None),
        ({"metadata": {"llama.rope.freq_base": 500.0}}, "logits"),
        ({"metadata": {"llama.attention.layer_norm_rms_epsilon": 1e-2}}, "logits"),
        ({"is_permuted": False}, "logits"),
        ({"metadata": {"tokenizer.ggml.pre": "smollm"}}, "tokens"),
        ({"metadata": {"tokenizer.ggml.add_bos_token": True}}, "tokens"),
        ({"metadata": {"tokenizer.chat_template": TEMPLATE.replace(": ", ":")}}, "prompt"),
        ({"metadata": {"tokenizer.ggml.eos_token_id": 2}}, "stops"),
    ],
    ids=["none", "rope", "epsilon", "permutation", "pre-tokenizer", "bos", "template", "end"],
)
def test_llama_cpp_parts_at_the_stage_of_the_fault(parity, llama, fault, stage):
    report = parity(llama.gguf(), llama.gguf(**fault))
    assert report["exit"] == bool(stage), report["said"]
    assert stage in report["failed"] if stage else not report["failed"]


def test_quantisation_does_not_hide_a_wrong_setting(parity, llama):
    report = parity(llama.folder, llama.gguf(kind="Q8_0", metadata={"llama.attention.layer_norm_rms_epsilon": 5e-4}))
    assert (report["failed"], "rms_norm_eps" in report["said"]) == ({"logits"}, True), report["said"]


def test_the_first_layer_that_diverges_is_named(parity, llama, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(llama.folder)
    model.model.layers[1].mlp.up_proj.weight.data.mul_(1.5)
    model.save_pretrained(shutil.copytree(llama.folder, tmp_path / "changed"))
    report = parity(tmp_path / "changed", llama.gguf(kind="Q8_0"))
    assert (report["exit"], report["failed"]) == (1, {"logits"})
    assert "first to diverge is layer.1" in report["said"]


def test_an_adapter_is_applied(parity, llama, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(llama.folder), config)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(shutil.copytree(llama.folder, tmp_path / "merged"))
    assert [parity(tmp_path / "adapter", it)["exit"] for it in (tmp_path / "merged", llama.folder)] == [0, 1]


@pytest.mark.parametrize("forgets", [False, True])
def test_an_onnx_decoder_is_run_with_its_cache(parity, llama, tmp_path, forgets):
    model = tf.AutoModelForCausalLM.from_pretrained(llama.folder)
    report = parity(llama.folder, save_decoder(model, tmp_path / "model.onnx", forgets))
    assert report["exit"] == forgets, report["said"]


@pytest.mark.parametrize("reads_mask", [True, False])
def test_a_sentence_encoder_is_run_on_padded_batches(parity, tmp_path, reads_mask):
    folder = save_encoder(tmp_path / "encoder")
    report = parity(folder, save_encoder_graph(folder, tmp_path / "model.onnx", reads_mask))
    assert report["exit"] == (not reads_mask), report["said"]


@contextmanager
def served(path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = f"llama-server --host 127.0.0.1 --port {port} --offline --jinja -np 1 -t 1 --log-disable -m {path}"
    with subprocess.Popen(command.split()) as server:
        try:
            while server.poll() is None:
                with (
                    suppress(OSError),
                    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                        f"http://127.0.0.1:{port}/health"
                    ),
                ):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.mark.parametrize("is_permuted", [True, False])
def test_a_server_is_asked_for_its_log_probabilities(parity, llama, is_permuted):
    with served(llama.gguf(is_permuted=is_permuted)) as address:
        report = parity(llama.folder, address)
    assert report["failed"] == (set() if is_permuted else {"logits"}), report["said"]
    assert report["exit"] == (not is_permuted)


def test_users_text_is_used_however_it_was_saved(parity, llama, tmp_path):
    (tmp_path / "plain.txt").write_text("the rain\nin 2012\n")
    (tmp_path / "windows.txt").write_text("the rain\nin 2012\n", encoding="utf-16", newline="\r\n")
    pair = llama.gguf(), llama.gguf(kind="Q8_0")
    plain, windows = (parity(*pair, "--text", tmp_path / it) for it in ("plain.txt", "windows.txt"))
    assert plain["exit"] == 0
    assert 0 < next(it["samples"] for it in plain["distances"] if it["case"] == "text") < 20
    assert plain["distances"] == windows["distances"]


def test_a_models_own_code_runs_only_when_trusted(parity, llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "own")
    config = (folder / "config.json").read_text()
    own = '"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}'
    (folder / "config.json").write_text(config.replace('"model_type": "llama"', own))
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nraise SystemExit('last words')")
    report = parity(folder, llama.folder, HF_HOME=str(tmp_path))
    assert (report["exit"], "remote-code" in report["codes"], (tmp_path / "ran").exists()) == (2, True, False)
    report = parity(folder, llama.folder, "--trust-remote-code", HF_HOME=str(tmp_path))
    assert (report["exit"], "last words" in report["said"], (tmp_path / "ran").exists()) == (2, True, True)


@pytest.mark.parametrize("program", ["python3", "llama-server"])
@pytest.mark.parametrize(
    ("script", "code"),
    [("kill -SEGV $$", "command-failed"), ("sleep 600 & wait", "timeout"), ("echo nonsense; exit", "command-failed")],
    ids=["crashes", "hangs", "nonsense"],
)
def test_a_faulty_runner_gives_no_verdict(parity, llama, tmp_path, program, script, code):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/libllama.so").touch()
    (tmp_path / "bin" / program).write_text(f"#!/bin/sh\necho last words >&2\n{script}\n")
    (tmp_path / "bin" / program).chmod(0o755)
    pair = (
        (llama.folder, shutil.copytree(llama.folder, tmp_path / "copy"))
        if program == "python3"
        else (llama.gguf(), llama.gguf())
    )
    report = parity(*pair, "--timeout", 2 if code == "timeout" else 600, VIRTUAL_ENV=str(tmp_path))
    assert (report["exit"], report["codes"][0], "last words" in report["said"]) == (2, code, True), report["said"]


def test_a_missing_runner_says_how_to_install_it(parity, llama):
    nothing = {"PATH": os.devnull, "VIRTUAL_ENV": "", "CONDA_PREFIX": ""}
    assert "conda install" in parity(llama.gguf(), llama.gguf(), **nothing)["said"]
    report = parity(llama.folder, llama.gguf(), **nothing)
    assert (report["exit"], "pip install" in report["said"]) == (2, True)
