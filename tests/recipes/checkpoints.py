"""Training checkpoints: finding the weights in one, and comparing two of them whole."""

import argparse
import copy
import pathlib

import numpy as np
import torch

from kit import (
    MISSING,
    PAIR,
    PASSES,
    case,
    cast,
    differs,
    identical,
    nudged,
    prefixed,
    save_pair,
    save_st,
    step,
    tensors,
    weights,
    without,
    write_json,
)


def trained_checkpoint():
    """What a plain PyTorch loop saves after one step of Adam."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    loss = model(torch.randn(5, 3)).square().mean()
    loss.backward()
    optimizer.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return {name: part.state_dict() for name, part in parts.items()} | {"loss": loss.detach(), "epoch": 1}


def averaged(state):
    return {name: value * 0.99 for name, value in state.items()}


@case
def release_without_frozen_encoder():
    """A training checkpoint against a release in several files that leaves out a frozen encoder."""
    state = weights()
    frozen = {"vision_encoder.proj.weight": torch.randn(4, 4), "vision_encoder.proj.bias": torch.randn(4)}
    moments = {i: {"exp_avg": torch.randn_like(v.float())} for i, v in enumerate((state | frozen).values())}
    torch.save(
        {
            "epoch": 39,
            "global_step": np.int64(4000),
            "state_dict": state | frozen,
            "optimizer_states": [{"state": moments}],
            "callbacks": {"best": torch.tensor(0.25)},
            "hyper_parameters": argparse.Namespace(lr=1e-3, data=pathlib.PurePosixPath("data/train")),
        },
        "epoch=39.ckpt",
    )
    for folder, part in {
        "whole": state,
        "no-bias": without(state, "out.bias"),
        "no-buffer": without(state, "norm.running_var"),
    }.items():
        save_st(dict(list(part.items())[:4]), f"{folder}/encoder.safetensors")
        save_st(dict(list(part.items())[4:]), f"{folder}/decoder.safetensors")
    line = "compare epoch=39.ckpt {} --ignore vision_encoder.*"
    yield step(line.format("whole"), 0, "identical", counts={"compared": 11, "ignored": 2})
    save_st(state | {"vision_encoder.proj.bias": torch.randn(4)}, "bad-encoder/model.safetensors")
    yield step("compare epoch=39.ckpt whole --allow-missing vision_encoder.*", 0, "identical", counts={"ignored": 2})
    yield step(
        "compare epoch=39.ckpt bad-encoder --allow-missing vision_encoder.*", 1, "different", counts={"different": 1}
    )
    yield step("compare epoch=39.ckpt whole", 1, "different", counts={"missing": 2})
    yield step(line.format("no-bias"), 1, "different", entries={"out.bias": {"status": "missing"}})
    yield step(line.format("no-buffer"), 1, "different", entries={"norm.running_var": {"status": "missing"}})


@case
def checkpoint_against_hub_package():
    """Nested weights with a DataParallel prefix and a cached buffer, against a folder that adds a prefix."""
    state = weights()
    torch.save(
        {
            "step": 10,
            "config": {"hidden": 8},
            "model_state": prefixed(state | {"rope.inv_freq": torch.rand(4)}, "module."),
        },
        "a.pt",
    )
    save_st(prefixed(state, "model."), "package/model.safetensors")
    write_json("package/config.json", {"hidden_size": 8})
    torch.save(argparse.Namespace(lr=1e-3), "package/training_args.bin")
    yield step("compare a.pt package --ignore *.inv_freq", 0, "equivalent", counts={"compared": 11, "ignored": 1})
    yield step("compare a.pt package", 1, "different", counts={"missing": 1, "extra": 0})


@case
def weights_beside_the_weights():
    """The checkpoint holds two networks and the export one of them."""
    encoder = weights()
    save_pair({"encoder": encoder, "decoder": {"up.weight": torch.randn(4, 4)}, "epoch": 3}, encoder)
    yield step(PAIR, 1, "different", counts={"missing": 1})
    yield step(PAIR + " --source-key encoder", 0, "identical")


@case
def weights_under_any_key():
    """The weights are found by what they are, not by what their key is called, and on either side."""
    state = tensors()
    save_st(state)
    layouts = {
        "model_state_dict": {"model_state_dict": state, "epoch": 1},
        "gewichte": {"gewichte": state, "epoch": 1},
        "run.nets.main": {"run": {"nets": {"main": state}, "seed": 7}},
    }
    for path, checkpoint in layouts.items():
        torch.save(checkpoint, f"{path}.pt")
        yield step(f"compare {path}.pt b.safetensors --strict", 0, "identical", counts={"compared": 3}, prints=[path])
        yield identical(3, f"compare b.safetensors {path}.pt")
    yield identical(3, "compare run.nets.main.pt gewichte.pt --source-key run.nets.main --export-key gewichte")
    yield step("compare gewichte.pt b.safetensors --source-key weights", 2, "error", says=["weights"])


@case
def training_state_is_not_counted():
    """Adam's moments, a scheduler, a loss and the generator's state are not weights."""
    checkpoint = trained_checkpoint() | {"rng_state": torch.get_rng_state()}
    save_pair(checkpoint, checkpoint["model"])
    save_st(without(checkpoint["model"], "1.bias"), "short.safetensors")
    yield identical(4, PAIR + " --strict")
    yield step("compare a.pt short.safetensors", 1, "different", counts={"missing": 1}, entries={"1.bias": MISSING})


@case
def loose_weight_beside_the_weights():
    """A learnt matrix saved next to the state dict is a weight that the export lacks."""
    state = tensors()
    save_pair({"model": state, "projection.weight": torch.nn.Parameter(torch.randn(4, 4)), "epoch": 3}, state)
    yield step(PAIR, 1, "different", counts={"missing": 1})


@case
def networks_under_their_keys():
    """Two networks of a checkpoint, exported together under their keys as prefixes."""
    encoder, decoder = tensors("down.weight mid.weight"), tensors("up.weight")
    export = prefixed(encoder, "encoder.") | prefixed(decoder, "decoder.")
    save_pair({"encoder": encoder, "decoder": decoder, "epoch": 3}, export)
    yield step(PAIR, 0, PASSES, counts={"compared": 3})


@case
def which_weight_set():
    """The checkpoint holds live and EMA weights: the report names the set that matched."""
    live = weights()
    ema = {name: value * 0.99 if value.is_floating_point() else value for name, value in live.items()}
    save_pair({"model": live, "model_ema": ema, "epoch": 3}, ema)
    yield step(PAIR, 0, PASSES, says=["model_ema"])
    yield step(PAIR + " --source-key model", 1, "different", says=["model_ema"])


@case
def live_or_averaged():
    """The average passes, and the live copy only when it is named. A mixture of the two matches neither."""
    live = tensors()
    ema = averaged(live)
    torch.save({"live_net": live, "ema": {"module": ema, "decay": 0.99}}, "a.pt")
    for name, state in {"live": live, "ema": ema, "mixed": live | {"fc2.weight": ema["fc2.weight"]}}.items():
        save_st(state, f"{name}.safetensors")
    save_st(cast(ema, torch.bfloat16), "rounded-ema.safetensors")
    yield step("compare a.pt live.safetensors", 2, "error", says=["`ema`.*--source-key live_net"])
    yield step("compare a.pt ema.safetensors", 0, PASSES, counts={"compared": 3}, says=[r"\bema\b"])
    yield step("compare a.pt rounded-ema.safetensors --allow-cast", 0, "close")
    yield step("compare a.pt mixed.safetensors", 1, "different", counts={"different": 1})
    yield identical(3, "compare a.pt live.safetensors --source-key live_net")


@case
def copies_that_share_frozen_layers():
    """The copies agree on all but one small tensor, which alone tells which was exported."""
    live = tensors(" ".join(f"frozen.{n}.weight" for n in range(12))) | tensors("tuned.bias", (2,))
    ema = {name: value.clone() for name, value in live.items()} | {"tuned.bias": live["tuned.bias"] * 0.99}
    save_pair({"state_dict": live, "state_dict_ema": ema}, ema)
    yield step(PAIR, 0, PASSES, says=["state_dict_ema"])


@case
def two_training_checkpoints():
    """Two checkpoints of one layout are compared whole, plain values included."""
    state = weights()

    def checkpoint(step_count, cursor):
        return {"model": state, "step": step_count, "loader": {"cursor": cursor}, "lr": 0.1, "note": "run"}

    torch.save(checkpoint(203, 17), "a.pt")
    torch.save(checkpoint(203, 17), "b.pt")
    torch.save(checkpoint(203, 0), "c.pt")
    torch.save(without(checkpoint(203, 17), "loader"), "d.pt")
    yield step("compare a.pt b.pt", 0, PASSES)
    yield step("compare a.pt d.pt", 1, "different", counts={"missing": 1})
    yield step("compare a.pt c.pt", 1, "different", counts={"different": 1}, entries={"loader.cursor": differs()})
    yield step("compare a.pt c.pt --source-key model --export-key model", 0, "identical", counts={"compared": 11})


@case
def optimizer_state_counts():
    """Between two checkpoints, the optimizer's tensors and settings are compared under dotted paths."""
    checkpoint = trained_checkpoint()
    torch.save(checkpoint, "a.pt")
    torch.save(copy.deepcopy(checkpoint), "same.pt")
    checkpoint["optimizer"]["state"][0]["step"] += 1
    checkpoint["optimizer"]["state"][3]["exp_avg"].zero_()
    checkpoint["optimizer"]["param_groups"][0]["lr"] = 0.01
    torch.save(checkpoint, "changed.pt")
    paths = ("optimizer.state.0.step", "optimizer.state.3.exp_avg", "optimizer.param_groups.0.lr")
    yield step("compare a.pt same.pt", 0, "identical")
    entries = dict.fromkeys(paths, differs())
    yield step("compare a.pt changed.pt", 1, "different", counts={"different": 3}, entries=entries)
    yield step("compare a.pt changed.pt --ignore optimizer.*", 0, "identical")


@case
def plain_values():
    """Each kind of plain value equals itself, NaN included, and differs from its nearest neighbour."""
    pairs = {
        "text": ("é", "e"),
        "bytes": (b"\xff\x00", b"\xfe\x00"),
        "flag": (True, False),
        "none": (None, "None"),
        "digits": (1, "1"),
        "seed": (2**127 + 1, 2**127),
        "negative": (-(2**70), 2**70),
        "rate": (0.1, np.nextafter(0.1, 1).item()),
        "best": (float("nan"), float("inf")),
        "dtype": (torch.float16, torch.bfloat16),
        "path": (pathlib.PurePosixPath("data/a"), pathlib.PurePosixPath("data/b")),
        "options": (argparse.Namespace(lr=1), argparse.Namespace(lr=2)),
    }
    state = tensors()
    for file, side in {"a": 0, "same": 0, "changed": 1}.items():
        torch.save({"model": state} | {name: pair[side] for name, pair in pairs.items()}, f"{file}.pt")
    yield step("compare a.pt same.pt", 0, "identical")
    yield step("compare a.pt changed.pt", 1, "different", counts={"different": len(pairs)})


@case
def paths_that_collide():
    """Two values with one dotted path: a change in either is never hidden by the other."""
    first, second = torch.randn(3), torch.randn(3)
    for file, (x, y) in {"a": (first, second), "x": (nudged(first), second), "y": (first, nudged(second))}.items():
        torch.save({"net.w": x, "net": {"w": y}}, f"{file}-dots.pt")
        torch.save({"net": {1: x, "1": y}}, f"{file}-keys.pt")
    for kind in ("dots", "keys"):
        for changed in "xy":
            yield step(f"compare a-{kind}.pt {changed}-{kind}.pt", [1, 2], codes=["few-elements"])
