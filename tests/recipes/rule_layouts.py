"""Rules that change a tensor's layout or values (`groups`, `stack`, `steps`), and what a proposal makes of layouts."""

import argparse
from pathlib import Path

import torch

from family_kit import causal, exchange, gives, renamed
from kit import PAIR, case, differs, equivalent, nudged, save_pair, save_st, step, tensors
from loader_kit import export, twin

QKV = ["q", "k", "v"]
MEGATRON_NAMES = [
    ("model.embed_tokens", "embedding.word_embeddings"),
    ("model.layers", "decoder.layers"),
    ("model.norm", "decoder.final_layernorm"),
    ("lm_head", "output_layer"),
    ("self_attn", "self_attention"),
    ("o_proj", "linear_proj"),
    ("down_proj", "linear_fc2"),
    ("post_attention_layernorm", "pre_mlp_layernorm"),
]


def with_rule(name, source, target, keys):
    Path(f"{name}.toml").write_text(f"version = 1\n\n[[rule]]\nsource = {source!r}\nexport = {target!r}\n{keys}\n")
    return f"--rules {name}.toml"


def proves(name, keys, source, honest, faulty, *via):
    """One rule from all of `source` to all of `honest`. It passes that, and fails each tensor of `faulty`."""
    rules = with_rule(name, list(source), list(honest), keys)
    for side, state in {"source": source, "honest": honest, "faulty": honest | faulty}.items():
        save_st(state, f"{name}-{side}.safetensors")
    line = f"compare {name}-source.safetensors {name}-{{}}.safetensors {rules}"
    yield step(line.format("honest"), 0, "equivalent", entries=dict.fromkeys(honest, equivalent(*via)))
    entries = dict.fromkeys(faulty, differs())
    yield step(line.format("faulty"), 1, "different", counts={"different": len(faulty)}, entries=entries)


def steps_prove(name, steps, source, honest, faulty, *via):
    yield from proves(name, f"steps = [{steps}]", {"w": source}, {"out": honest}, {"out": faulty}, *via)


def by_group(parts, groups, axis=0):
    return torch.cat([part.unflatten(axis, (groups, -1)) for part in parts], axis + 1).flatten(axis, axis + 1)


def evens_first(weight, heads):
    """As transformers' converter for Llama permutes Q and K."""
    return weight.view(heads, -1, 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


@case
def groups():
    """Each group holds its queries, key and value together. Three plain blocks are the fault, in both directions."""
    for axis in (0, 1):
        parts = {name: torch.randn(rows, 5).movedim(0, axis) for name, rows in zip(QKV, (8, 4, 4), strict=True)}
        fused = {"qkv": by_group(parts.values(), 2, axis)}
        blocks = dict(zip(QKV, fused["qkv"].split([8, 4, 4], axis), strict=True))
        plain = {"qkv": torch.cat(list(parts.values()), axis)}
        keys = f"axis = {axis}\ngroups = 2"
        yield from proves(f"split-{axis}", keys, fused, parts, blocks, "split")
        yield from proves(f"join-{axis}", keys, parts, fused, plain, "concat")


@case
def stack():
    """Experts are stacked along a new axis, or taken out of a stack, in the order of the rule."""
    experts = tensors("e0 e1 e2")
    for axis in (0, -1):
        whole, keys = torch.stack(list(experts.values()), axis), f"stack = true\naxis = {axis}"
        crossed = {"e0": experts["e1"], "e1": experts["e0"]}
        yield from proves(f"stack{axis}", keys, experts, {"all": whole}, {"all": whole.roll(1, axis)}, "concat")
        yield from proves(f"unstack{axis}", keys, {"all": whole}, experts, crossed, "split")


@case
def permute():
    """A square kernel goes to channels last. The faulty port exchanges its height and width."""
    kernel = torch.randn(4, 2, 3, 3)
    honest, faulty = kernel.permute(2, 3, 1, 0), kernel.permute(3, 2, 1, 0)
    yield from steps_prove("kernel", "{permute = [2, 3, 1, 0]}", kernel, honest, faulty, "transpose")


@case
def reshape():
    """A projection gains an axis of heads. The faulty port takes the heads for the inner axis."""
    weight = torch.randn(6, 5)
    faulty = weight.view(3, 2, 5).transpose(0, 1)
    yield from steps_prove("heads", "{reshape = [2, -1, 5]}", weight, weight.view(2, 3, 5), faulty, "reshape")


@case
def swap_halves():
    """The halves change places along the stated axis, and along no other."""
    weight = torch.randn(4, 4)
    for axis in (0, 1):
        honest, faulty = weight.roll(2, axis), weight.roll(2, 1 - axis)
        yield from steps_prove(f"axis-{axis}", f"{{swap_halves = {axis}}}", weight, honest, faulty, "permute")


@case
def rotary():
    """Within each head the even rows go first. Another count of heads, or the other direction, is the fault."""
    pairs = torch.randn(16, 3)
    halves = evens_first(pairs, 2)
    yield from steps_prove("forward", "{rotary = {heads = 2}}", pairs, halves, evens_first(pairs, 1), "permute")
    inverse = "{rotary = {heads = 2, inverse = true}}"
    yield from steps_prove("inverse", inverse, halves, pairs, evens_first(halves, 2), "permute")
    yield from steps_prove("columns", "{rotary = {heads = 2, axis = 1}}", pairs.T, halves.T, pairs.T, "permute")


@case
def scale():
    """The port multiplies in the tensor's own dtype. One that forgets to is the fault."""
    for name, dtype in {"f32": torch.float32, "bf16": torch.bfloat16}.items():
        weight = torch.randn(6, 5).to(dtype)
        for factor in (0.5, 0.3):
            yield from steps_prove(
                f"{name}-{factor}", f"{{scale = {factor}}}", weight, weight * factor, weight, "scale"
            )


@case
def offset():
    """A norm's gain is stored with its one added. A single element to which it was added twice is the fault."""
    for name, dtype in {"f32": torch.float32, "bf16": torch.bfloat16}.items():
        gain = torch.randn(8).to(dtype)
        yield from steps_prove(name, "{offset = 1.0}", gain, gain + 1, nudged(gain + 1, 3), "offset")


@case
def order_of_operations():
    """The transpose comes first, then the steps as listed, and the split last."""
    weight = torch.randn(3, 8)
    yield from steps_prove("steps", "{scale = 0.5}, {offset = 1.0}", weight, weight * 0.5 + 1, (weight + 1) * 0.5)
    up, gate = weight.T.chunk(2)
    keys = "transpose = true\nsteps = [{swap_halves = 0}]"
    yield from proves("keys", keys, {"w": weight}, {"gate": gate, "up": up}, {"gate": up, "up": gate}, "split")


@case
def rules_that_cannot_be_read():
    """A rule that could fit no tensor gives no verdict, and its message has the line."""
    save_pair(tensors("w", (6, 4)), tensors("a b", (3, 4)))
    mistakes = {
        "zero-groups": (["a", "b"], "groups = 0", "at least 1"),
        "negative-groups": (["a", "b"], "groups = -2", "-2"),
        "grouped-stack": (["a", "b"], "groups = 2\nstack = true", "stack"),
        "lone-stack": ("a", "stack = true", "several"),
        "unknown-step": ("a", "steps = [{flip = 0}]", "flip"),
        "no-heads": ("a", "steps = [{rotary = {axis = 0}}]", "heads"),
        "misspelt": ("a", "steps = [{rotary = {heads = 1, invert = true}}]", "invert"),
    }
    for name, (target, keys, message) in mistakes.items():
        rules = with_rule(name, "w", target, keys)
        yield step(f"{PAIR} {rules}", 2, "error", codes=["bad-rules"], says=[message, r"line \d"])


@case
def rules_that_do_not_fit():
    """A permutation that is none, or sizes that the tensor does not have, fail with the reason."""
    weight = torch.randn(6, 5)
    save_pair({"w": weight}, {"out": weight})
    steps = {
        "repeated-axis": ("permute = [0, 0]", "no order of its axes"),
        "too-few-axes": ("permute = [0]", "no order of its axes"),
        "absent-axis": ("permute = [0, 2]", "no axis 2"),
        "other-size": ("reshape = [4, 8]", "cannot be reshaped"),
        "two-unknowns": ("reshape = [-1, -1]", "cannot be reshaped"),
        "negative-size": ("reshape = [-6, -5]", "cannot be reshaped"),
        "odd-halves": ("swap_halves = 1", "do not make up"),
        "odd-heads": ("rotary = {heads = 2}", "groups of pairs"),
        "zero-heads": ("rotary = {heads = 0}", "groups of pairs"),
    }
    for name, (operation, reason) in steps.items():
        yield step(f"{PAIR} {with_rule(name, 'w', 'out', f'steps = [{{{operation}}}]')}", [1, 2], says=[reason])
    save_st(dict(zip("ab", weight.chunk(2), strict=True)), "parts.safetensors")
    for name, (keys, reason) in {
        "groups": ("groups = 2", "do not make up"),
        "stack": ("stack = true", "2 parts"),
    }.items():
        yield step(f"compare a.pt parts.safetensors {with_rule(name, 'w', ['a', 'b'], keys)}", [1, 2], says=[reason])


@case
def exchanged_layers_get_no_rule():
    """A port renames every layer and exchanges two. The proposal says so, and passing it does not excuse them."""
    for count in (2, 4):
        source = tensors(" ".join(f"h.{n}.{part}" for n in range(count) for part in ("attn", "mlp")))
        honest = renamed(source, (r"^h\.", "blocks."))
        for side, state in {"source": source, "honest": honest, "crossed": exchange(".0.", ".1.")(honest)}.items():
            save_st(state, f"{side}-{count}.safetensors")
        line = f"compare source-{count}.safetensors {{}}-{count}.safetensors"
        yield step(
            f"{line.format('honest')} --write-rules honest-{count}.toml", 1, "different", says=["It assumes that"]
        )
        yield step(f"{line.format('honest')} --rules honest-{count}.toml", 0, "equivalent")
        crossed = f"{line.format('crossed')} {{}} crossed-{count}.toml"
        yield step(crossed.format("--write-rules"), 1, "different", codes=["breaks-pattern"], says=["changed places"])
        # Of two layers, none is left from which to draw a rule. Of four, the rule of the others shows the fault.
        counts = {"missing": 4, "extra": 4} if count == 2 else {"different": 4, "equivalent": 4}
        yield step(crossed.format("--rules"), 1, "different", counts=counts)


@case
def megatron_grouped_qkv():
    """Megatron stores each group's queries, key and value together. Three plain blocks are a fault, not a rule."""
    model = causal("llama", hidden_size=16, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    state = model.state_dict()
    fused, blocks = dict(state), dict(state)
    for n in range(2):
        names = [f"model.layers.{n}.self_attn.{part}_proj.weight" for part in QKV]
        qkv = by_group([fused.pop(name) for name in names], 2)
        blocks |= dict(zip(names, qkv.split([len(state[name]) for name in names]), strict=True))
        mlp = torch.cat([fused.pop(f"model.layers.{n}.mlp.{part}_proj.weight") for part in ("gate", "up")])
        fused |= {f"model.layers.{n}.self_attn.linear_qkv.weight": qkv, f"model.layers.{n}.mlp.linear_fc1.weight": mlp}
    args = argparse.Namespace(
        num_layers=2,
        hidden_size=16,
        kv_channels=4,
        num_attention_heads=4,
        group_query_attention=True,
        num_query_groups=2,
    )
    checkpoint = {"args": args, "checkpoint_version": 3.0, "iteration": 100, "model": renamed(fused, *MEGATRON_NAMES)}
    torch.save(checkpoint, "model_optim_rng.pt")
    twin(export(model, "honest"), "blocks", blocks)
    assert (gives("honest", model), gives("blocks", model)) == ("same", "other")
    yield step("compare model_optim_rng.pt honest", 0, "equivalent", says=["linear_qkv is cut into 2 groups"])
    yield step("compare model_optim_rng.pt blocks", 1, "different", entries={names[1]: {"status": "different"}})
