"""When a dropped name is accounted for by a tie."""

import safetensors.torch
import torch

from kit import (
    MISSING,
    PAIR,
    Net,
    case,
    cast,
    differs,
    equivalent,
    nudged,
    save_pair,
    save_shards,
    save_st,
    step,
    tensors,
    weights,
    without,
    write_json,
)
from loader_kit import SMALLEST, decoder

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def llama():
    """A whole Llama whose head is a copy of its embedding, so that only a declaration can tie it."""
    state = decoder(**SMALLEST).state_dict()
    return state | {HEAD: state[EMBED].clone()}


def save_package(state, folder, tied, architecture="LlamaForCausalLM"):
    save_st(state, f"{folder}/model.safetensors")
    config = {"model_type": "llama", "architectures": [architecture], "tie_word_embeddings": tied}
    write_json(f"{folder}/config.json", SMALLEST | config)


def with_equal_head():
    """The head is a copy, not a view, so only a declaration can tie it."""
    state = tensors(f"{EMBED} model.q.weight")
    return state | {HEAD: state[EMBED].clone()}


@case
def tied_weight_dropped():
    """safetensors keeps one name of a tied pair; either may be the one kept."""
    state = weights()
    state["head.weight"] = state["embed.weight"]
    save_pair(state, without(state, "head.weight"))
    save_st(without(state, "embed.weight"), "c.safetensors")
    yield step(PAIR, 0, "equivalent", counts={"missing": 0})
    yield step("compare a.pt c.safetensors", 0, "equivalent", says=["embed.weight"])


@case
def untied_weight_dropped():
    """A dropped tensor is missing, even when it shares a storage or equals another by chance."""
    fused = torch.randn(8, 4)
    state = weights() | {"q": fused[:4], "k": fused[4:], "bias1": torch.zeros(4), "bias2": torch.zeros(4)}
    save_pair(state, without(state, "head.weight", "k", "bias2"))
    yield step(PAIR, 1, "different", counts={"missing": 3})


@case
def three_names():
    """T5 keeps one of four tied names. Each dropped name has an entry that points to the kept one."""
    dropped = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", HEAD)
    kept = tensors("shared.weight encoder.q.weight")
    save_pair(kept | dict.fromkeys(dropped, kept["shared.weight"]), kept)
    entries = dict.fromkeys(dropped, equivalent("tie") | {"export": "shared.weight"})
    yield step(PAIR, 0, "equivalent", counts={"compared": 5}, entries=entries)


@case
def another_view_is_no_tie():
    """The transpose of a kept tensor shares its storage, but is not the same view."""
    kept = tensors("encoder.weight", (4, 4))
    save_pair(kept | {"decoder.weight": kept["encoder.weight"].t()}, kept)
    yield step(PAIR, 1, "different", entries={"decoder.weight": MISSING})


@case
def kept_tensor_decides():
    """A tie is only as good as the kept tensor, even when that one's own name is ignored."""
    state = tensors(f"{EMBED} model.q.weight")
    torch.save(state | {HEAD: state[EMBED]}, "a.pt")
    save_st(cast(state, torch.bfloat16), "rounded.safetensors")
    save_st(state | {EMBED: nudged(state[EMBED])}, "changed.safetensors")
    save_st(state | {HEAD: nudged(state[EMBED])}, "untied.safetensors")
    yield step("compare a.pt rounded.safetensors --allow-cast", 0, "close", counts={"missing": 0})
    yield step("compare a.pt changed.safetensors", 1, "different", codes=["few-elements"])
    yield step(f"compare a.pt changed.safetensors --ignore {EMBED}", 1, "different", codes=["missing"])
    yield step("compare a.pt untied.safetensors", 1, "different", entries={HEAD: differs(mismatched=1)})


@case
def declared_in_metadata():
    """save_model records the name that it drops. The declaration holds only where the source's values agree."""
    model = Net()
    model.head.weight = model.embed.weight
    safetensors.torch.save_model(model, "b.safetensors")
    state = {name: value.clone() for name, value in model.state_dict().items()}
    torch.save(state, "a.pt")
    torch.save(state | {"head.weight": nudged(state["head.weight"])}, "unequal.pt")
    save_st(without(state, "head.weight"), "undeclared.safetensors")
    yield step(PAIR, 0, "equivalent", entries={"head.weight": equivalent("tie")})
    yield step("compare b.safetensors a.pt", 0, "equivalent")
    yield step("compare b.safetensors unequal.pt", 1, "different", codes=["extra"])
    yield step("compare unequal.pt b.safetensors", 1, "different", codes=["missing"])
    yield step("compare a.pt undeclared.safetensors", 1, "different", entries={"head.weight": MISSING})


@case
def declared_in_config():
    """tie_word_embeddings lets either name go, on either side, when the values agree."""
    state = llama()
    save_package(state, "both", True)
    save_package(without(state, HEAD), "no-head", True)
    save_package(without(state, EMBED), "no-embedding", True)
    torch.save(state | {HEAD: nudged(state[HEAD])}, "unequal.pt")
    yield step("compare both no-head", 0, "equivalent", entries={HEAD: equivalent("tie") | {"export": EMBED}})
    yield step("compare both no-embedding", 0, "equivalent", entries={EMBED: equivalent("tie") | {"export": HEAD}})
    yield step("compare no-head both", 0, "equivalent")
    yield step("compare unequal.pt no-head", 1, "different", entries={HEAD: MISSING})
    yield step("compare no-head unequal.pt", 1, "different", codes=["extra"])


@case
def config_ties_only_the_head():
    """The flag says nothing of other tensors that happen to be equal, even to the embedding."""
    state = llama()
    copies = {"model.k.weight": state["model.norm.weight"].clone(), "model.v.weight": state[EMBED].clone()}
    save_package(state | copies, "source", True)
    save_package(without(state, HEAD), "export", True)
    yield step("compare source export", 1, "different", counts={"missing": 2}, entries=dict.fromkeys(copies, MISSING))


@case
def tie_switched_off():
    """The source was tied, but the export's config says not, so its loader would make up a new head."""
    state = llama()
    torch.save(state | {HEAD: state[EMBED]}, "a.pt")
    save_package(without(state, HEAD), "tied", True)
    save_package(without(state, HEAD), "export", False)
    yield step("compare a.pt tied", 0, "equivalent")
    yield step("compare a.pt export", 1, "broken", says=[HEAD])


@case
def index_lists_a_dropped_name():
    """The Hub's converter leaves the dropped name in the index, and declares it in the shard."""
    state = with_equal_head()
    torch.save(state, "a.pt")
    for folder, metadata in {"declared": {HEAD: EMBED}, "undeclared": None}.items():
        save_shards(state, folder, 2)
        save_st({EMBED: state[EMBED]}, f"{folder}/model-00001-of-00002.safetensors", metadata)
    yield step("compare a.pt declared", 0, "equivalent", entries={HEAD: equivalent("tie")})
    yield step("check declared", 0, "sound")
    yield step("check undeclared", 1, "broken", says=[HEAD])


@case
def tie_flag():
    """The config's tie flag must agree with the tensors."""
    state = llama()
    save_package(state | {HEAD: nudged(state[HEAD])}, "lies", True)
    save_package(state, "kept", True)
    save_package(without(state, HEAD), "dropped", True)
    yield step("check lies", 1, "broken", says=["tie_word_embeddings"])
    yield step("check kept", 0, "sound")
    yield step("compare kept dropped", 0, "equivalent")


@case
def untied_without_a_head():
    """The config promises a head of its own, and the package has none."""
    state = without(llama(), HEAD)
    save_package(state, "model", False)
    save_package(state, "headless", False, "LlamaModel")
    yield step("check model", 1, "broken", says=["tie_word_embeddings"])
    yield step("check headless", 0, "sound")
