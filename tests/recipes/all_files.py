"""Training checkpoints compared whole: --all-files, and the summary by kind of state."""

import copy
import random
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import nn

from kit import (
    EXTRA,
    MISSING,
    as_saved_on_windows,
    case,
    copy_of,
    differs,
    edit_json,
    nudged,
    passes,
    read_json,
    save_shards,
    save_st,
    step,
    tensors,
    with_folder,
    write_json,
)
from loader_kit import decoder


def trained(reset_at=None):
    torch.manual_seed(0)
    model = nn.ModuleDict({"generator": nn.Linear(4, 2), "data_norm": nn.BatchNorm1d(2)})
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    for at in range(4):
        if at == reset_at:
            optimizer.state.clear()
        optimizer.zero_grad()
        model["data_norm"](model["generator"](torch.randn(3, 4))).pow(3).sum().backward()
        optimizer.step()
        scheduler.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": torch.GradScaler("cpu")}
    return {name: part.state_dict() for name, part in parts.items()} | {"rng": torch.get_rng_state()[:64].clone()}


def save_folder(folder, state):
    save_st(state["model"], f"{folder}/model.safetensors")
    for name in ("optimizer", "scheduler"):
        torch.save(state[name], f"{folder}/{name}.pt")
    torch.save(state["rng"], with_folder(f"{folder}/rank0/rng_state.pth"))
    write_json(f"{folder}/state.json", {"step": 4, "loader": {"order": [2, 0, 1]}, "losses": [float("nan"), 1.5]})


def whole(export, *arguments, **expected):
    return step(f"compare a {export} --all-files", *arguments, **expected)


@case
def kinds_of_state():
    """Two checkpoint files are summed up by kind. Layers named like state are still parameters."""
    torch.save(trained(), "a.pt")
    torch.save(trained(reset_at=2), "reset.pt")
    same = r"parameters same \(7\), optimizer state same .*scheduler same .*scaler same .*random state same \(1\)\.$"
    yield step(f"compare a.pt {copy_of('a.pt')}", 0, "identical", says=[same])
    blame = r"Not restored: the optimizer state \(optimizer.state.\{0..3\}.step\)\. Drifted as a result: parameters"
    yield step("compare a.pt reset.pt", 1, "different", says=[blame, "scheduler same"])


@case
def every_file_counts():
    """What a loader skips is compared, in subfolders too, and a file on one side only is missing or extra."""
    state = trained()
    save_folder("a", state)
    save_folder("reset", trained(reset_at=2) | {"model": state["model"]})
    yield step("compare a reset", 0, "identical", says=["optimizer.pt.*--all-files"])
    yield whole("reset", 1, "different", entries={"optimizer.pt.state.0.step": differs()}, says=["parameters same"])
    yield whole("reset --ignore optimizer.pt", 0, "identical")
    save_folder("rng", state | {"rng": nudged(state["rng"])})
    yield whole("rng", 1, "different", entries={"rank0.rng_state.pth": differs()}, says=["random state DIFFERENT"])
    save_folder("order", state)
    edit_json("order/state.json", lambda it: it["loader"]["order"].reverse())
    yield whole("order", 1, "different", entries={"state.json.loader.order": differs()}, says=["data cursor DIFFERENT"])
    save_st(state["model"], "bare/model.safetensors")
    yield whole("bare", 1, "different", entries={"scheduler.pt.last_epoch": MISSING})
    yield step("compare bare a --all-files", 1, "different", entries={"state.json.step": EXTRA})
    Path("cut").mkdir()
    save_folder("cut", state)
    Path("cut/scheduler.pt").write_bytes(b"")
    yield whole("cut", 1, "broken", says=["scheduler.pt is empty"])


@case
def no_false_alarm():
    """Another sharding, another way to save JSON, a newer library and a log change nothing."""
    state = trained()
    for folder, version in (("a", "4.0"), ("b", "5.0")):
        save_folder(folder, state)
        write_json(f"{folder}/config.json", {"model_type": "generator", "transformers_version": version})
        Path(f"{folder}/train.log").write_text(version)
        Path(f"{folder}/scalars.json").write_text('{"loss": 1}\n{"loss": 2}\n')
    Path("b/model.safetensors").unlink()
    save_shards(state["model"], "b", 2, stem="pytorch_model", suffix="bin")
    as_saved_on_windows("b/state.json")
    yield whole("b --strict", 0, "identical", passed=True, says=["train.log"])


@case
def other_files():
    """Settings, checkpoints of other frameworks and text are not passed over in silence."""
    save_st(tensors(), "a/model.safetensors")
    write_json("a/tokenizer/tokenizer_config.json", {"padding_side": "left"})
    random.seed(0)
    np.random.seed(0)
    Path("a/state.msgpack").write_bytes(random.randbytes(32))
    Path("a/notes.txt").write_text("5")
    Path("a/cursor.txt").write_text("5")
    for name in ("1.npy", "2.npy"):
        np.save(f"a/{name}", np.random.rand(3))
    for folder in ("msgpack", "text", "cursor", "cut", "setting", "no-settings"):
        shutil.copytree("a", folder)
    Path("msgpack/state.msgpack").write_bytes(random.randbytes(32))
    yield whole("msgpack", 1, "different", entries={"state.msgpack": differs()}, counts={"compared": 7})
    Path("cursor/cursor.txt").write_text("6")
    yield whole("cursor", 1, "different", entries={"cursor.txt": differs()})
    Path("cut/state.json").write_text('{"step": 2')
    yield step(f"compare cut {copy_of('cut')} --all-files", 1, "broken", says=["state.json"])
    Path("text/notes.txt").write_text("6")
    yield whole("text", 2, "error", says=["notes.txt.*--ignore"])
    yield whole("text --strict --ignore notes.txt", 0, "identical", passed=True)
    write_json("setting/tokenizer/tokenizer_config.json", {"padding_side": "right"})
    yield whole("setting", 1, "different", says=["padding_side"])
    shutil.rmtree("no-settings/tokenizer")
    yield whole("no-settings", 1, "different", says=["tokenizer/tokenizer_config.json: missing"])
    yield whole("no-settings --weights-only", 0, "identical")


@case
def text_state_under_all_files():
    """A text file that says where the data stream stands differs; a log may."""
    state = tensors()
    for folder, shard, seconds in (("a", 3, 41), ("b", 3, 44), ("c", 0, 44)):
        save_st(state, f"{folder}/model.safetensors")
        Path(folder, "stream.yaml").write_text(f"shard: {shard}\nrow: 512\n")
        Path(folder, "train.log").write_text(f"finished in {seconds} s\n")
    yield passes("compare a b --all-files")
    yield step("compare a c --all-files", 2, "error", says=[r"stream\.yaml"])
    yield passes("compare a c --all-files --ignore stream.yaml")


@case
def trainer_runs_differ_in_timings():
    """Two equal Trainer runs record other timings and folders; another step count is a real difference."""
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (4, 6))]
    start = decoder(num_hidden_layers=1)
    for folder in ("first", "second"):
        trainer = tf.Trainer(
            copy.deepcopy(start),
            tf.TrainingArguments(
                folder,
                max_steps=2,
                per_device_train_batch_size=2,
                eval_strategy="steps",
                eval_steps=1,
                logging_steps=1,
                save_steps=2,
                use_cpu=True,
                report_to=[],
                disable_tqdm=True,
                optim="sgd",
            ),
            train_dataset=rows,
            eval_dataset=rows,
        )
        trainer.save_metrics("train", trainer.train().metrics)
        trainer.save_metrics("eval", trainer.evaluate())
        trainer.save_state()
    first, second = (load_file(f"{folder}/checkpoint-2/model.safetensors") for folder in ("first", "second"))
    assert all(torch.equal(value, second[name]) for name, value in first.items())
    assert read_json("first/all_results.json") != read_json("second/all_results.json")
    write_json("rewound.json", read_json("second/checkpoint-2/trainer_state.json") | {"global_step": 1})
    yield passes("compare first/checkpoint-2 second/checkpoint-2 --all-files")
    yield passes("compare first second --all-files")
    yield {"overwrite": "second/checkpoint-2/trainer_state.json", "with": "rewound.json"}
    yield step("compare first second --all-files", 1, "different", says=["global_step"])
