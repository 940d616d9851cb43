"""Reports, options, exceptions, and how the package shares its process."""

import html
import inspect
import json
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import typing
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import samemodel
import samples
from networks import Net

QUICKSTART = Path(__file__).resolve().parents[2] / "examples/quickstart"
SOURCE, GOOD, FAULTY = (QUICKSTART / name for name in ("checkpoint.pt", "model.safetensors", "faulty.safetensors"))
COMMAND = [sys.executable, "-m", "samemodel"]
#: A terabyte to read, and no memory.
ENDLESS = {"w": np.broadcast_to(np.zeros(1 << 16, "f4"), (1 << 22, 1 << 16))}


def printed(*words):
    return subprocess.run([*COMMAND, *words], capture_output=True, text=True, check=False).stdout


def test_a_report_is_what_the_command_prints(tmp_path):
    report = samemodel.compare(SOURCE, FAULTY, html=tmp_path / "page.html")
    assert (bool(report), report.passed, report.verdict) == (False, False, "different")
    assert f"{report}\n" == f"{report!r}\n" == printed("compare", SOURCE, FAULTY)
    assert report.to_text(all=True) == printed("compare", SOURCE, FAULTY, "--all")
    assert report.to_markdown() == printed("compare", SOURCE, FAULTY, "--markdown")
    assert report.to_json() + "\n" == printed("compare", SOURCE, FAULTY, "--json")
    assert report.to_html() == (tmp_path / "page.html").read_text()
    assert html.unescape(re.fullmatch(r'<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', report._repr_html_())[1]) == (
        report.to_html()
    )
    fields = json.loads(report.to_json())
    assert (report.counts, report.entries, report.findings) == (fields["counts"], fields["entries"], fields["findings"])
    assert (report.counts.different, report.counts.tensors, report.findings[0].severity) == (5, None, "error")
    assert not hasattr(report.counts, "diferent")


def test_assert_same_raises_the_text_of_the_report():
    assert samemodel.assert_same(SOURCE, GOOD).verdict == "equivalent"
    with pytest.raises(AssertionError) as caught:
        samemodel.assert_same(SOURCE, GOOD, require="identical")
    assert str(caught.value) == str(samemodel.compare(SOURCE, GOOD, require="identical"))


def test_no_verdict_is_an_exception_that_can_cross_processes():
    with pytest.raises(samemodel.Error, match=r"-absent\.pt does not exist") as caught:
        samemodel.compare("-absent.pt", GOOD)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.report.findings[0].code) == (str(caught.value), "not-found")


def test_options_reach_the_engine():
    source, export = {"a.w": np.ones(3), "-b": np.ones(2)}, {"c.v": np.ones(3) + 1e-3}
    for rename in "*.w=c.v", ["a.w=c.v"], {"a.w": "c.v"}:
        assert samemodel.compare(source, export, rename=rename, ignore="-b", atol=np.float32(0.01), rules=None)
    assert not samemodel.compare(source, export, rename={"a.w": "c.v"}, allow_missing={"-b"}, atol=1e-4)


def test_pr_and_the_hub(hub, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    for name, value in hub.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    assert samemodel.pr("acme/single", samples.GOOD)
    assert samemodel.pr("acme/single", samples.TAMPERED).verdict == "different"
    hub.add("acme/net", {"model.safetensors": safetensors.torch.save(Net().state_dict())})
    assert samemodel.compare(Net(), "hf://acme/net").verdict == "identical"
    assert samemodel.compare("hf://acme/net", Net(seed=1)).verdict == "different"
    # The threads that have just done that work do not exist in a forked child.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(samemodel.pr, ("acme/sharded", samples.GOOD)).get(timeout=60)


def test_every_flag_of_the_command_has_a_keyword():
    shown_by_the_report = {"help", "json", "markdown", "all"}
    commands = set(re.findall(r"^  (\w+)  ", printed("--help").split("Options:")[0], re.MULTILINE))
    assert "compare" in commands
    for command in commands - {"serve", "completions", "help"}:
        flags = re.findall(r"^ +(?:-\w, )?--([\w-]+)", printed(command, "--help"), re.MULTILINE)
        function = getattr(samemodel, command)
        options = function.__annotations__["options"]
        options = eval(options, function.__globals__) if isinstance(options, str) else options
        keywords = {*inspect.signature(function).parameters, *typing.get_type_hints(typing.get_args(options)[0])}
        keywords = {keyword.rstrip("_") for keyword in keywords}
        assert "json" in flags
        assert {flag.replace("-", "_") for flag in flags} - shown_by_the_report - keywords == set(), command


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        (42, {}, TypeError, "source must be a path, an address, an nn.Module or a dict of arrays, not int"),
        (torch.ones(2), {}, TypeError, "not Tensor"),
        (Net, {}, TypeError, "not type"),
        ({"w": lambda: 0}, {}, TypeError, "torch.save could not save"),
        (GOOD, {"alow_cast": True}, TypeError, "no option 'alow_cast'. Did you mean 'allow_cast'"),
        (GOOD, {"strict": "no"}, TypeError, "strict must be True or False, not str"),
        (GOOD, {"atol": "0.1"}, TypeError, "atol must be a number"),
        (GOOD, {"ignore": [1]}, TypeError, "Each member of ignore must be a string"),
        (GOOD, {"rules": 1}, TypeError, "rules must be a path"),
        (GOOD, {"require": "close"}, ValueError, "possible values: identical, equivalent"),
        (GOOD, {"atol": -1}, samemodel.Error, "not negative"),
        (GOOD, {"allow_missing_frozen": True}, TypeError, "needs a live source"),
        (Net().state_dict(), {"allow_missing_frozen": True}, TypeError, "needs an nn.Module"),
        ({"w": torch.ones(4, device="meta")}, {}, samemodel.Error, "w.* on the meta device"),
        (lambda: {"w": freed()}, {}, samemodel.Error, "storage has been freed"),
        (lambda: {"w": torch.nn.UninitializedParameter()}, {}, samemodel.Error, "lazy module"),
        (lambda: {"w": torch._subclasses.FakeTensorMode().from_tensor(torch.ones(4))}, {}, samemodel.Error, "Fake"),
        ({"w": np.ones(4, "datetime64[s]")}, {}, samemodel.Error, "dtype datetime64"),
    ],
)
def test_bad_input(source, options, error, words):
    with pytest.raises(error, match=words):
        samemodel.compare(source() if inspect.isfunction(source) else source, {"w": torch.ones(4)}, **options)


def test_two_models_without_values_do_not_pass():
    for empty in Net().to("meta"), {}:
        with pytest.raises(samemodel.Error):
            samemodel.compare(empty, empty)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=re.escape("needs onnxscript. Install with: pip install 'samemodel[onnx]'")):
        samemodel.export_onnx(Net(), torch.ones(2, 6), tmp_path / "model.onnx")


def test_files_and_numpy_need_no_torch():
    script = f"""
import sys, samemodel
assert samemodel.compare({str(SOURCE)!r}, {str(GOOD)!r})
assert not {{"torch", "numpy", "onnxruntime"}} & sys.modules.keys()
import numpy
assert samemodel.compare({{"w": numpy.ones(2)}}, {{"w": numpy.ones(2)}}) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_threads_run_and_ctrl_c_stops_the_work():
    # The timer's thread needs the GIL to send its signal.
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        samemodel.compare(ENDLESS, ENDLESS)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.1


def test_ctrl_c_ends_the_command():
    with subprocess.Popen([*COMMAND, "serve", "--port=0"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        assert b"127.0.0.1" in server.stdout.readline()
        server.send_signal(signal.SIGINT)
        assert server.wait(timeout=60) == -signal.SIGINT


def test_a_forked_child_can_compare():
    assert samemodel.compare(SOURCE, GOOD)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(samemodel.compare, (SOURCE, FAULTY)).get(timeout=60).counts.different == 5
