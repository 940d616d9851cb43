"""Weights that look like something that may be left out, and the reverse."""

import copy

import torch
from torch import nn

from kit import (
    MISSING,
    PAIR,
    PASSES,
    case,
    copy_of,
    nudged,
    prefixed,
    save_pair,
    save_st,
    step,
    tensors,
    weights,
    with_folder,
    write_json,
)


@case
def heads_with_copy_words():
    """A dropped head is missing, though its key says `student` or `last` and its shape occurs in the model."""
    state = weights()
    for key in ("student_head", "last_layer", "target_proj"):
        torch.save({"model": state, key: nn.Linear(8, 8).state_dict()}, f"{key}.pt")
        save_st(state)
        yield step(f"compare {key}.pt b.safetensors", 1, "different", counts={"missing": 2})


@case
def towers_that_share_an_embedding():
    """Two networks of one layout are not copies because their largest tensor is the same."""
    embed = {"embed.weight": torch.randn(50, 8)}
    encoder = embed | tensors()
    save_pair({"encoder": encoder, "decoder": embed | tensors()}, encoder)
    yield step(PAIR, 1, "different", counts={"missing": 3})


@case
def weights_with_state_words():
    """A word such as `hyper` or `stats` in a name does not make training state."""
    state = weights()
    beside = {
        "hyper_net": nn.GRU(2, 2).state_dict(),
        "amp_decoder": {"codebook": torch.randn(4, 4)},
        "obs_stats": {"mean": torch.randn(4)},
        "mean": torch.randn(3),
        "quantizer": {"random_codebook": torch.arange(6).view(2, 3)},
    }
    save_pair({"model": state} | beside, state)
    yield step(PAIR, 1, "different", counts={"missing": 8})


@case
def moments_are_not_the_weights():
    """An export of the optimizer's moments is not the model."""
    moments = tensors()
    save_pair({"model": tensors(), "optimizer": {"exp_avg": moments}}, moments)
    yield step(PAIR, 1, "different", counts={"different": 3})


@case
def optimizer_under_any_name():
    """Adagrad's state is told by its structure, and a NaN among the metrics breaks nothing."""
    model = nn.Linear(4, 3)
    checkpoint = {
        "model": model.state_dict(),
        "g_solver": torch.optim.Adagrad(model.parameters()).state_dict(),
        "metrics": {"iou": torch.tensor([0.5, float("nan")])},
    }
    save_pair(checkpoint, model.state_dict())
    yield step(PAIR + " --strict", 0, "identical")
    yield step("check a.pt", 0, "sound")


@case
def average_inside_the_state_dict():
    """Live and averaged weights under two prefixes of one state dict: the live ones pass only when named."""
    live = tensors()
    average = {name: value * 0.99 for name, value in live.items()}
    save_pair({"state_dict": prefixed(live, "model.") | prefixed(average, "ema_model."), "epoch": 1}, live)
    save_st(average, "c.safetensors")
    yield step(PAIR, 2, "error", says=["`state_dict.ema_model`.*--source-key state_dict.model"])
    yield step(f"{PAIR} --source-key state_dict.model", 0, PASSES, counts={"compared": 3})
    yield step("compare a.pt c.safetensors", 0, PASSES, says=["compared is `state_dict.ema_model`"])


@case
def average_without_buffers():
    """An export of an average that holds parameters only lacks the buffers, and nothing else."""
    live = weights()
    average = {name: value * 0.99 for name, value in live.items() if not name.startswith("norm.")}
    save_pair({"model": live, "ema": average}, average)
    yield step(PAIR, 1, "different", counts={"missing": 3, "different": 0})


@case
def rules_inside_a_checkpoint():
    """A transposing rule applies within the weight set, though the names also pair without it."""
    state = tensors(shape=(4, 4))
    save_pair({"model": prefixed(state, "module."), "epoch": 1}, {name: value.t() for name, value in state.items()})
    yield step(PAIR + " --write-rules rules.toml", 1, "different", says=["explain 3 tensors"])
    yield step(PAIR + " --rules rules.toml", 0, "equivalent")


@case
def modules_with_other_layers():
    """Two pickled modules differ by a layer without weights, or by a private attribute."""
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    model._scale = torch.ones(2)
    scaled = copy.deepcopy(model)
    scaled._scale *= 2
    shorter = copy.deepcopy(model)
    del shorter[1]
    for name, module in {"a": model, "copy": copy.deepcopy(model), "scaled": scaled, "shorter": shorter}.items():
        torch.save(module, f"{name}.pt")
    yield step("compare a.pt copy.pt --strict", 0, "identical")
    yield step("compare a.pt scaled.pt", 1, "different", says=["_scale"])
    yield step("compare a.pt shorter.pt", 1, "different", entries={"1.__class__": MISSING})


@case
def tensors_in_odd_places():
    """A tensor as a dict's key, and one as an attribute of a state dict, are compared too."""
    key, state = torch.randn(3), nn.Linear(2, 2).state_dict()
    for name, (as_key, attribute) in {"a": (key, key), "key": (nudged(key), key), "attr": (key, nudged(key))}.items():
        state.extra = attribute.clone()
        torch.save({"model": state, "table": {as_key: 1}}, f"{name}.pt")
    yield step("compare a.pt key.pt", 1, "different", counts={"different": 1})
    yield step("compare a.pt attr.pt", 1, "different", counts={"different": 1})


@case
def parts_of_a_folder():
    """Deep subfolders and their settings are compared, and so is each weights file beside a model with no loader."""
    state = tensors()
    for folder in ("old", "deep", "config"):
        save_st(state, f"{folder}/a/model.safetensors")
        save_st(tensors() if folder == "deep" else state, f"{folder}/b/c/model.safetensors")
        write_json(f"{folder}/a/config.json", {"model_type": "towers", "rope_theta": 1e4 + (folder == "config")})
    yield step("compare old deep", 1, "different", counts={"different": 3})
    yield step("compare old config", 1, "different", says=["rope_theta"])
    for folder, stray in (("family", "head.pt"), ("extension", "head.th")):
        save_st(state, f"{folder}/model.safetensors")
        torch.save(tensors(), with_folder(f"{folder}/{stray}"))
        line = f"compare {folder} {copy_of(folder)}"
        yield step(f"{line} --strict", 0, "identical", counts={"compared": 6})
        yield {"overwrite": f"{folder}/{stray}", "with": "other.pt"}
        yield step(line, 1, "different", counts={"different": 3})
    torch.save(tensors(), "other.pt")
    yield step("compare old/a old/b/c", 1, "different", says=["no settings"])
    yield step("compare old/a old/b/c --weights-only", 0, "identical")


@case
def tie_flag_of_the_export():
    """A tie flag that contradicts the export's tensors breaks it; a head under another name is no fault."""
    state = tensors("model.embed_tokens.weight lm_head.weight", (20, 8))
    torch.save(state, "a.pt")
    save_st(state, "tied/model.safetensors")
    write_json("tied/config.json", {"tie_word_embeddings": True})
    yield step("compare a.pt tied", 1, "broken", says=["tie_word_embeddings"])
    for folder, names in (("named", "wte.weight pred_layer.proj.weight"), ("headless", "wte.weight")):
        save_st(tensors(names, (20, 8)), f"{folder}/model.safetensors")
        write_json(f"{folder}/config.json", {"tie_word_embeddings": False, "architectures": ["XForCausalLM"]})
    yield step("check named", 0, "sound")
    yield step("check headless", 1, "broken", says=["no head"])
