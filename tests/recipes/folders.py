"""Which files of a folder are the model, and what can be wrong with an index."""

import argparse
import hashlib
from pathlib import Path

import torch

from kit import (
    as_saved_on_windows,
    case,
    cast,
    differs,
    edit_json,
    identical,
    refused,
    save_pair,
    save_shards,
    save_st,
    step,
    tensors,
    weights,
    with_folder,
    write_json,
)

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def sharded(*folders):
    """Write a.pt, and its tensors as two shards in each folder: fc1 and fc3 in the first, fc2 in the second."""
    state = tensors()
    torch.save(state, "a.pt")
    for folder in folders:
        save_shards(state, folder, 2)
    return state


def repoint(folder, name, shard):
    edit_json(f"{folder}/{INDEX}", lambda index: index["weight_map"].update({name: shard}))


@case
def resharded():
    """Three .bin shards against two safetensors shards; then with one value changed."""
    state = weights()
    save_shards(state, "old", 3, "pytorch_model", "bin")
    save_shards(state, "new", 2)
    state["head.weight"][19, 7] += 1
    save_shards(state, "bad", 2)
    yield identical(11, "compare old new")
    yield identical(11, "compare old/pytorch_model.bin.index.json new/model.safetensors.index.json")
    yield step("compare old bad", 1, "different", entries={"head.weight": differs(mismatched=1, first_index=[19, 7])})


@case
def same_name_in_two_files():
    """Two files of a release disagree about a tensor; neither may win silently."""
    state = weights()
    torch.save(state, "a.pt")
    save_st({"out.bias": torch.randn(6)}, "release/extras.safetensors")
    save_st(state, "release/main.safetensors")
    yield step("compare a.pt release", 1, "broken", says=["out.bias"])


@case
def what_a_loader_reads():
    """The index wins over other weight files, which are listed; a trainer's files are not the weights."""
    sharded("model")
    save_st(tensors(), "model/consolidated.safetensors")
    torch.save(tensors(), "model/pytorch_model.bin")
    torch.save({"state": {0: {"exp_avg": torch.randn(3, 4)}}, "param_groups": []}, "model/optimizer.pt")
    torch.save(argparse.Namespace(lr=1e-3), "model/training_args.bin")
    yield step("compare a.pt model", 0, "identical", counts={"compared": 3}, prints=["consolidated.safetensors"])


@case
def trainer_output():
    """With no index and no standard name, the trainer's files are still left out."""
    state = sharded()
    torch.save(state, with_folder("run/generator.pth"))
    torch.save({"state": {0: {"exp_avg": torch.randn(3, 4)}}, "param_groups": []}, "run/optimizer.pt")
    torch.save({"cpu": torch.arange(8, dtype=torch.uint8)}, "run/rng_state.pth")
    torch.save({"last_epoch": 3}, "run/scheduler.pt")
    torch.save(argparse.Namespace(lr=1e-3), "run/training_args.bin")
    Path("run/README.md").write_text("# A model\n")
    yield step("compare a.pt run", 0, "identical", counts={"compared": 3}, prints=["generator.pth"])


@case
def hub_cache():
    """A snapshot's files are symlinks to blobs outside it, which have no extensions."""
    sharded("snapshots/main")
    Path("blobs").mkdir()
    for file in list(Path("snapshots/main").iterdir()):
        blob = file.rename(f"blobs/{hashlib.sha1(file.read_bytes()).hexdigest()}")
        file.symlink_to("../.." / blob)
    yield identical(3, "compare a.pt snapshots/main")
    yield identical(3, f"compare a.pt snapshots/main/{INDEX}")
    yield step("check snapshots/main", 0, "sound")


@case
def index_as_people_save_it():
    """A BOM, CRLF, another key order and Python's NaN change nothing."""
    sharded("model")
    edit_json(f"model/{INDEX}", lambda index: index.update(metadata=index.pop("metadata") | {"loss": float("nan")}))
    as_saved_on_windows(f"model/{INDEX}")
    yield identical(3, "compare a.pt model")
    yield identical(3, f"compare a.pt model/{INDEX}")
    yield step("check model", 0, "sound")


@case
def malformed_index():
    """A wrong index gets its line, and the shards beside it are not read in its place."""
    sharded("syntax", "no-map")
    path = Path("syntax", INDEX)
    path.write_text(path.read_text().replace('"weight_map": {', '"weight_map" {'))
    assert "weight_map" in path.read_text().splitlines()[4]
    write_json(f"no-map/{INDEX}", {"metadata": {}})
    yield refused("compare a.pt syntax", INDEX, r"line 5\b|:5\b")
    yield refused("compare a.pt no-map", INDEX)


@case
def shard_outside_the_folder():
    """An index cannot reach a file outside its folder, though that file would make the model whole."""
    sharded("parent", "detour")
    for folder, shard in {"parent": "../outside.safetensors", "detour": "sub/../../outside.safetensors"}.items():
        Path(folder, SECOND).replace("outside.safetensors")
        with_folder(f"{folder}/sub/README.md").write_text("# Notes\n")
        repoint(folder, "fc2.weight", shard)
        yield refused(f"compare a.pt {folder}", "outside.safetensors")
        yield refused(f"check {folder}/{INDEX}", "outside.safetensors")


@case
def lost_shard():
    """A shard is gone, with the index or without it. Ignoring its tensors does not mend the model."""
    sharded("indexed", "bare")
    for path in (f"indexed/{SECOND}", f"bare/{SECOND}", f"bare/{INDEX}"):
        Path(path).unlink()
    for line in ("compare a.pt indexed", "compare indexed indexed", "check indexed"):
        yield step(line, 1, "broken", says=[SECOND])
    yield step("check bare", 1, "broken", says=["00002"])


@case
def index_disagrees_with_shards():
    """The index names a tensor that no shard holds, the wrong shard, or not all that the shards hold."""
    state = sharded("phantom", "misplaced", "unlisted", "twice")
    repoint("phantom", "fc4.weight", SECOND)
    repoint("misplaced", "fc3.weight", SECOND)
    save_st({"fc2.weight": state["fc2.weight"]} | tensors("stowaway.weight"), f"unlisted/{SECOND}")
    save_st({"fc2.weight": state["fc2.weight"]} | tensors("fc1.weight"), f"twice/{SECOND}")
    for folder, name in {"phantom": "fc4", "misplaced": "fc3", "twice": "fc1"}.items():
        yield step(f"check {folder}", 1, "broken", says=[name])
    yield step("compare a.pt phantom", 1, "broken", says=["fc4"])
    yield step("compare a.pt twice", 1, "broken", says=["fc1"])
    yield step("compare a.pt unlisted", 1, ["broken", "different"], says=["stowaway"])
    yield step("check unlisted --strict", 1, says=["stowaway"])


@case
def stale_files():
    """An index from before resharding; old safetensors that loaders prefer to the new .bin."""
    state = weights()
    save_shards(state, "good", 3)
    save_shards(state, "stale-index", 2)
    Path("stale-index/model.safetensors.index.json").write_bytes(Path("good/model.safetensors.index.json").read_bytes())
    save_st(weights(), "stale-weights/model.safetensors")
    torch.save(state, "stale-weights/pytorch_model.bin")
    save_st(state, "both-agree/model.safetensors")
    torch.save(state, "both-agree/pytorch_model.bin")
    yield step("check good", 0, "sound")
    yield step("check stale-index", 1, "broken", says=["of-00003"])
    yield step("check stale-weights", 1, "broken", says=["pytorch_model.bin", "model.safetensors"])
    yield step("check both-agree", 0, "sound")
    yield step("compare good both-agree", 0, "identical")


@case
def pipeline_folder():
    """A pipeline of components in subfolders, with an fp16 variant beside the default weights."""
    parts = {"unet": weights(), "vae": weights()}
    for part, state in parts.items():
        Path(f"old/{part}").mkdir(parents=True)
        torch.save(state, f"old/{part}/diffusion_pytorch_model.bin")
        for folder in ("new", "bad"):
            save_st(
                weights() if (folder, part) == ("bad", "vae") else state,
                f"{folder}/{part}/diffusion_pytorch_model.safetensors",
            )
            save_st(cast(state, torch.float16), f"{folder}/{part}/diffusion_pytorch_model.fp16.safetensors")
    for folder in ("old", "new", "bad"):
        write_json(
            f"{folder}/model_index.json", {"unet": ["diffusers", "UNet2DModel"], "vae": ["diffusers", "AutoencoderKL"]}
        )
    yield step("compare old new", 0, "identical", counts={"compared": 22})
    yield step("compare old bad", 1, "different", codes=["unrelated"])


@case
def pipeline_loses_a_component():
    """Components with the same inner names stay apart, and a lost one is not overlooked."""
    unet, vae = tensors(), tensors()
    layouts = {"old": {"unet": unet, "vae": vae}, "swapped": {"unet": vae, "vae": unet}, "lost": {"unet": unet}}
    for folder, parts in layouts.items():
        write_json(f"{folder}/model_index.json", {part: ["diffusers", "Model"] for part in ("unet", "vae")})
        for part, state in parts.items():
            save_st(state, f"{folder}/{part}/diffusion_pytorch_model.safetensors")
    yield step("compare old swapped", 1, "different", counts={"different": 6})
    yield step("compare old lost", 1, ["different", "broken"], says=["vae"])


@case
def variants():
    """--variant picks its own files, single or sharded, and does not fall back to other weights."""
    full = tensors()
    half = cast(full, torch.float16)
    save_pair(full, half)
    save_st(half, "single/model.fp16.safetensors")
    save_shards(half, "sharded", 2, "model.fp16")
    Path("sharded/model.fp16.safetensors.index.json").rename("sharded/model.safetensors.index.fp16.json")
    for folder in ("single", "sharded"):
        save_st(full, f"{folder}/model.safetensors")
        yield identical(3, f"compare a.pt {folder}")
        yield identical(3, f"compare b.safetensors {folder} --variant fp16")
        yield step(f"compare a.pt {folder} --variant fp16 --allow-cast", 0, "close")
    yield step("compare single sharded --variant bf16", 2, "error", says=["bf16"])
