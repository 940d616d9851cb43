"""Rules files: discovering them, proving a model against them, and refusing wrong ones."""

from pathlib import Path

import torch

from kit import (
    PAIR,
    as_saved_on_windows,
    case,
    cast,
    differs,
    equivalent,
    nudged,
    prefixed,
    save_pair,
    save_st,
    step,
    tensors,
    without,
    write_json,
)

LAYERS = range(4)
WITH_RULES = PAIR + " --rules rules.toml"

SPLIT_RULES = """\
version = 1
ignore = ["h.*.mask"]

[[rule]]
source = "h.{n}.qkv"
export = ["layers.{n}.q", "layers.{n}.k", "layers.{n}.v"]
transpose = true
axis = 0
"""


def discovered_then_proved(flags="", verdict="equivalent", **expected):
    yield step(f"{PAIR} --write-rules rules.toml {flags}", 1, "different", codes=["proposed-rule"])
    yield step(f"{WITH_RULES} {flags}", 0, verdict, **expected)


def fused_attention():
    """What SPLIT_RULES describes: K and V are narrower than Q, as with grouped queries."""
    source, export = {}, {}
    for n in (0, 1, 10):
        source |= {f"h.{n}.qkv": torch.randn(4, 10), f"h.{n}.mask": torch.ones(2)}
        parts = source[f"h.{n}.qkv"].t().split([6, 2, 2])
        export |= {f"layers.{n}.{name}": part for name, part in zip("qkv", parts, strict=True)}
    return source, export


@case
def rules_are_discovered():
    """A port that renames, transposes, splits and fuses: the proposed rules then prove it, and catch a later fault."""
    state, export = {}, {}
    for n in range(3):
        qkv, proj, gate, up = torch.randn(8, 24), torch.randn(8, 8), torch.randn(12, 8), torch.randn(12, 8)
        state |= {
            f"h.{n}.c_attn.w": qkv,
            f"h.{n}.c_proj.w": proj,
            f"h.{n}.gate.w": gate,
            f"h.{n}.up.w": up,
            f"h.{n}.ln.g": torch.randn(8),
        }
        export |= {f"blocks.{n}.{name}.weight": part.t() for name, part in zip("qkv", qkv.chunk(3, 1), strict=False)}
        export |= {
            f"blocks.{n}.o.weight": proj.t(),
            f"blocks.{n}.gate_up.weight": torch.cat([gate, up]),
            f"blocks.{n}.norm.weight": state[f"h.{n}.ln.g"],
        }
    save_pair(state, export)
    save_st(
        export | {"blocks.1.q.weight": export["blocks.1.k.weight"], "blocks.1.k.weight": export["blocks.1.q.weight"]},
        "c.safetensors",
    )
    yield step(PAIR + " --write-rules rules.toml", 1, "different", codes=["proposed-rule"])
    yield step(PAIR + " --rules rules.toml", 0, "equivalent", counts={"missing": 0, "extra": 0})
    yield step("compare a.pt c.safetensors --rules rules.toml", 1, "different", codes=["swapped"])


@case
def both_axes():
    """Splits and concatenations are found along rows and columns, in uneven parts, and for vectors."""
    source, export = {}, {}
    for n in LAYERS:
        for axis, name in enumerate(("rows", "columns")):
            whole = torch.randn(10, 10)
            source[f"h.{n}.{name}"] = whole
            export |= dict(zip((f"b.{n}.{name}_{part}" for part in "qkv"), whole.split([6, 2, 2], axis), strict=True))
            gate, up = torch.randn(3, 5), torch.randn(3, 5)
            source |= {f"h.{n}.gate_{name}": gate, f"h.{n}.up_{name}": up}
            export[f"b.{n}.fused_{name}"] = torch.cat([up, gate], axis)
        source[f"h.{n}.bias"] = torch.randn(14)
        export |= dict(zip((f"b.{n}.q_bias", f"b.{n}.k_bias"), source[f"h.{n}.bias"].chunk(2), strict=True))
    save_pair(source, export)
    entries = {
        "b.1.columns_k": equivalent("split"),
        "b.2.fused_columns": equivalent("concat") | {"sources": ["h.2.up_columns", "h.2.gate_columns"]},
    }
    yield from discovered_then_proved(counts={"compared": len(export)}, entries=entries)


@case
def discovered_under_a_cast():
    """A port to bf16 is explained too; its rules pass only with --allow-cast."""
    source, export = {}, {}
    for n in LAYERS:
        source |= tensors(f"h.{n}.qk h.{n}.out h.{n}.gate h.{n}.up", (6, 8))
        q, k = source[f"h.{n}.qk"].chunk(2, 1)
        export |= {f"b.{n}.q": q.t(), f"b.{n}.k": k.t(), f"b.{n}.o": source[f"h.{n}.out"].t()}
        export[f"b.{n}.ffn"] = torch.cat([source[f"h.{n}.gate"], source[f"h.{n}.up"]])
    save_pair(source, cast(export, torch.bfloat16))
    yield from discovered_then_proved("--allow-cast", "close", counts={"close": len(export)})
    yield step(WITH_RULES, 1, "different", entries={"b.0.o": differs("rounded")})


@case
def constants_follow_their_neighbours():
    """Every norm is all ones and every bias all zeros, so only the names can say which is which."""
    source, export = {}, {}
    for n in LAYERS:
        layer = {"weight": torch.randn(5, 5), "bias": torch.zeros(5), "gain": torch.ones(5)}
        source |= prefixed(layer, f"h.{n}.c_fc.")
        export |= prefixed(layer, f"blocks.{n}.up.")
    save_pair(source, export)
    entries = {f"h.{n}.c_fc.{part}": {"export": f"blocks.{n}.up.{part}"} for n in LAYERS for part in ("bias", "gain")}
    yield from discovered_then_proved(entries=entries)


@case
def layer_breaks_the_pattern():
    """One layer was not transposed, or has Q and K exchanged. It gets no rule of its own, so it still fails."""
    source = tensors(" ".join(f"h.{n}.{part}" for n in LAYERS for part in ("wq", "wk")), (5, 5))
    export = {f"b.{n}.{part}": source[f"h.{n}.w{part}"].t() for n in LAYERS for part in "qk"}
    save_pair(source, export)
    faults = {
        "untransposed": {"b.2.q": source["h.2.wq"]},
        "exchanged": {"b.2.q": export["b.2.k"], "b.2.k": export["b.2.q"]},
        "changed": {"b.2.q": nudged(export["b.2.q"])},
    }
    for name, fault in faults.items():
        save_st(export | fault, f"{name}.safetensors")
        line = f"compare a.pt {name}.safetensors"
        yield step(f"{line} --write-rules {name}.toml", 1, "different", says=[r"b\.2\.|h\.2\."])
        yield step(f"{line} --rules {name}.toml", 1, "different", entries=dict.fromkeys(fault, differs()))
        yield step(f"{PAIR} --rules {name}.toml", 0, "equivalent")


@case
def experts_and_odd_names():
    """Rules range over two numbers at once, and quote names that TOML or a pattern would misread."""
    source = tensors(" ".join(f"h.{n}.experts.{e}.w1" for n in range(2) for e in range(3)) + ' say"\\é')
    export = {name.replace("h.", "b.").replace("w1", "gate").replace("say", "tell"): v for name, v in source.items()}
    save_pair(source, export)
    yield from discovered_then_proved(counts={"compared": 7})


@case
def transposed_under_its_own_name():
    """A transpose needs no rename to be proposed as a rule."""
    source = tensors(" ".join(f"layers.{n}.weight" for n in LAYERS))
    save_pair(source, {name: value.t() for name, value in source.items()})
    yield from discovered_then_proved(entries=dict.fromkeys(source, equivalent("transpose")))


@case
def inputs_are_never_overwritten():
    """--write-rules pointed at one of the models leaves it as it was."""
    source, export = fused_attention()
    save_pair(source, export)
    for file in ("a.pt", "b.safetensors"):
        yield step(f"{PAIR} --write-rules {file}", [1, 2], codes=["usage"])
        yield step(f"check {file}", 0, "sound")


@case
def written_by_hand():
    """The parts' shapes give their sizes. A BOM and CRLF change nothing; parts that leave rows over fail."""
    source, export = fused_attention()
    save_pair(source, export)
    save_st(export | {"layers.1.v": export["layers.1.v"][:1]}, "short.safetensors")
    save_st(without(export, "layers.1.v"), "absent.safetensors")
    for file in ("rules.toml", "windows.toml"):
        Path(file).write_text(SPLIT_RULES)
        entries = {"layers.10.k": equivalent("transpose", "split")}
        yield step(f"{PAIR} --rules {file}", 0, "equivalent", counts={"compared": 9, "ignored": 3}, entries=entries)
    as_saved_on_windows("windows.toml")
    for faulty in ("short", "absent"):
        yield step(f"compare a.pt {faulty}.safetensors --rules rules.toml", [1, 2], says=[r"h\.1\.qkv|layers\.1\."])


@case
def wrong_toml():
    """A wrong rules file gives no verdict, and its message has the line or the cause."""
    save_pair(*fused_attention())
    mistakes = {
        "syntax": ('"h.{n}.qkv"', "h.{n}.qkv", r"line 5\b|:5\b"),
        "misspelt": ("transpose", "transposed", r"line 7\b|:7\b"),
        "mistyped": ("axis = 0", 'axis = "rows"', r"line 8\b|:8\b"),
        "future": ("version = 1", "version = 2", "version"),
        "unbound": ("layers.{n}.k", "layers.{m}.k", r"\{m\}"),
        "repeated": ("layers.{n}.k", "layers.{n}.q", r"\.q\b"),
    }
    for name, (right, wrong, message) in mistakes.items():
        Path(f"{name}.toml").write_text(SPLIT_RULES.replace(right, wrong))
        yield step(f"{PAIR} --rules {name}.toml", 2, "error", says=[message])
    Path("axis.toml").write_text(SPLIT_RULES.replace("axis = 0", "axis = 2"))
    yield step(PAIR + " --rules axis.toml", [1, 2], says=["axis"])
    yield step(PAIR + " --rules nowhere.toml", 2, "error", says=["nowhere.toml"])


@case
def two_tensors_to_one_name():
    """Refused in both forms of rules, even though the two tensors are equal."""
    values = torch.randn(3, 4)
    save_pair({"h.0.w": values, "h.1.w": values.clone()}, {"merged.w": values})
    Path("rules.toml").write_text('version = 1\n\n[[rule]]\nsource = "h.{n}.w"\nexport = "merged.w"\n')
    write_json("rules.json", {"h.0.w": "merged.w", "h.1.w": "merged.w"})
    for file in ("rules.toml", "rules.json"):
        yield step(f"{PAIR} --rules {file}", 2, "error", says=[r"merged\.w|\{n\}"])


@case
def json_table():
    """A table may exchange two names, and may come from Windows. A wrong one gets its line."""
    state = tensors()
    save_pair(state, state | {"fc1.weight": state["fc2.weight"], "fc2.weight": state["fc1.weight"]})
    write_json("table.json", {"fc1.weight": "fc2.weight", "fc2.weight": "fc1.weight"})
    as_saved_on_windows("table.json")
    Path("syntax.json").write_text('{\n "fc1.weight": "fc2.weight",\n "fc2.weight" "fc1.weight"\n}\n')
    write_json("number.json", {"fc1.weight": 2})
    yield step(PAIR + " --rules table.json", 0, "equivalent", counts={"equivalent": 2, "identical": 1})
    yield step(PAIR + " --rules syntax.json", 2, "error", says=["syntax.json", r"line 3\b|:3\b"])
    yield step(PAIR + " --rules number.json", 2, "error", says=["number.json"])
