"""Writes what llama.cpp asks of a GGUF file, from its source: for each architecture that has a file in
data/gguf/architectures, the keys and tensors that it reads; and how each pre-tokenizer splits a text.

python tools/make_gguf_tables.py path/to/llama.cpp
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cpp_statements import Statement, arguments, calls, function_body, postfix, statements, without_comments

DATA = Path(__file__).resolve().parents[1] / "crates/samemodel-core/data/gguf"
IS_MLA = "$attention.key_length_mla 0 else bool $attention.value_length_mla 0 else bool and"
#: The names that every loading function has, as formulas. `$tokens` is the size of the vocabulary.
USUAL = {
    "i": "#0",
    "il": "#0",
    "n_layer": "$block_count",
    "n_vocab": "$tokens",
    "n_token_types": "$tokenizer.ggml.token_type_count",
    "n_embd": "$embedding_length",
    "n_ctx_train": "$context_length",
    "n_ff": "$feed_forward_length",
    "n_ff_exp": "$expert_feed_forward_length 0 else",
    "n_head": "$attention.head_count",
    "n_head_kv": "$attention.head_count_kv",
    "n_embd_head_k": "$attention.key_length",
    "n_embd_head_v": "$attention.value_length",
    "n_embd_k_gqa": "$attention.key_length $attention.head_count_kv *",
    "n_embd_v_gqa": "$attention.value_length $attention.head_count_kv *",
    "n_embd_gqa": "$attention.value_length $attention.head_count_kv *",
    "n_rot": "$rope.dimension_count",
    "is_mla": IS_MLA,
    "n_embd_head_k_mla": f"{IS_MLA} $attention.key_length_mla $attention.key_length if",
    "n_embd_head_v_mla": f"{IS_MLA} $attention.value_length_mla $attention.value_length if",
    "n_expert": "$expert_count",
    "n_expert_used": "$expert_used_count",
}
#: Flags that are 0 for every layer but those that predict further tokens.
REQUIRED = {"0", "flags", "trunk_flags", "separate_flags"}
#: llama.cpp has code in place of these patterns. None is for code that no pattern matches.
DIGITS_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
IN_CODE = {
    r"\p{AFMoE_digits}": DIGITS_FROM_THE_RIGHT,
    r"\d{1,3}(?=(?:\d{3})*\b)": DIGITS_FROM_THE_RIGHT,
    r"\p{Han}+": None,
}

Row = dict[str, Any]


class Source:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: dict[str, str] = dict(
            re.findall(r'\{\s*(LLM_(?:ARCH|KV|TENSOR)_\w+),\s*"([^"]*)"\s*\}', self.read("llama-arch.cpp"))
        )
        self.model = self.read("llama-model.cpp")
        self.parents = dict(re.findall(r"struct (llama_model_\w+) : public (\w+)", self.read("models/models.h")))
        #: The settings that are 0 unless a file states them.
        self.zeros = set(re.findall(r"uint32_t +(\w+) += 0;", self.read("llama-hparams.h")))
        self.models = [self.read(f"models/{path.name}") for path in sorted(folder.glob("models/*.cpp"))]

    def read(self, name: str) -> str:
        return without_comments((self.folder / name).read_text())

    def constant(self, architecture: str) -> str:
        return next(key for key, value in self.names.items() if value == architecture and "_ARCH_" in key)

    def method(self, architecture: str, name: str) -> list[Statement]:
        constant = self.constant(architecture)
        owner = re.findall(rf"case {constant}:\s*(?:case \w+:\s*)*return new (\w+)", self.model)[0]
        while not (body := next(filter(None, (function_body(it, f"{owner}::{name}") for it in self.models)), None)):
            owner = self.parents[owner]
        # One function may load several architectures.
        body = re.sub(
            r"\barch ([=!])= (LLM_ARCH_\w+)", lambda it: str(int((it[2] == constant) == (it[1] == "="))), body
        )
        return statements(body)

    def key(self, constant: str) -> str:
        name = self.names[constant]
        return name.removeprefix("%s.") if name.startswith("%s.") else f"/{name}"

    def reads(self, body: list[Statement], is_certain: bool = True) -> Iterator[tuple[str, str, bool]]:
        """Each key, the field that it fills, and whether loading fails without it."""
        for statement in body:
            for key, target, *rest in calls(statement.text, r"ml\.get_(?:key|arr|key_or_arr|arr_n)"):
                yield self.key(key), target, is_certain and rest[-1:] not in (["false"], ["0.0f"])
            if "load_swa_pattern" in statement.text:
                yield "attention.sliding_window_pattern", "", False
            is_taken = statement.kind == "block" or (statement.kind, statement.text) == ("if", "1")
            yield from self.reads(statement.body, is_certain and is_taken)
            yield from self.reads(statement.otherwise, False)

    def row(self, architecture: str) -> Row:
        common = statements(function_body(self.model, "llama_model_base::load_hparams") or "")
        common = [it for it in common if not re.search(r"arch == LLM_ARCH_WAV", it.text)]
        settings, tensors = (self.method(architecture, f"load_arch_{it}") for it in ("hparams", "tensors"))
        own = list(self.reads(settings))
        reads = [*self.reads(common), *own]
        # The widths of its heads differ from layer to layer.
        varies = any(key == "attention.key_length_swa" for key, _, _ in own) or "head_k_swa" in repr(tensors)
        usual = {name: "?" if varies and re.search("head_[kv]$|gqa|n_rot", name) else it for name, it in USUAL.items()}
        fields = {target.removeprefix("hparams."): f"${key}" for key, target, _ in reads if "hparams." in target}
        # The architecture's file has the default.
        fields |= {"is_recr": fields["is_recr_impl"]} if "is_recr_impl" in fields else {}
        assigned = Counter(re.findall(r"hparams\.(\w+)(?:\[\w+\])? +[-+*/|]?= ", repr(common + settings)))
        fields |= {name: f"{it} 0 else" for name, it in fields.items() if name in self.zeros and not assigned[name]}
        loading = Loading(self, fields | usual)
        loading.follow(settings, {name for name, count in assigned.items() if count == 1} - fields.keys())
        required = {key for key, _, is_required in reads if is_required}
        checks = [it for it in settings if it.kind == "if" and is_refusal(it.body) and not it.otherwise]
        checks = [it for it in checks if not assigned.keys() & re.findall(r"hparams\.(\w+)", it.text)]
        return {
            "needs": sorted(required),
            "reads": sorted({key for key, _, _ in reads if not key.startswith("/")} - required),
            "tensors": loading.of([*checks, *tensors]),
        }


def is_refusal(body: list[Statement]) -> bool:
    return len(body) == 1 and body[0].text.startswith("throw ")


class Loading:
    """Follows a function that creates tensors. `known` has the formula of each name in scope."""

    def __init__(self, source: Source, known: dict[str, str]) -> None:
        self.source, self.known = source, dict(known)
        if "hparams.n_layer" not in self.known:
            self.known |= {f"hparams.{name}": formula for name, formula in self.known.items()}

    def follow(self, body: list[Statement], fields: set[str]) -> None:
        """Learns those of `fields` that are set without a condition, for the model or for each layer."""
        for statement in body:
            found = re.fullmatch(r"hparams\.((\w+?)(?:_impl)?)(?:\[il?\])? = (.*)", statement.text)
            if statement.kind == "simple" and found and found[1] in fields:
                self.known.setdefault(f"hparams.{found[2]}", self.formula(found[3]))
            elif statement.kind == "for" and self.condition(statement) == "#0 $block_count <":
                self.follow(statement.body, fields)

    def formula(self, expression: str) -> str:
        def meaning(name: str) -> str:
            if name in ("NULL", "nullptr"):
                return "false"
            field = re.fullmatch(r"hparams\.(\w+)(?:\((?:i|il|0)?\))?", name)
            return self.known.get(f"hparams.{field[1]}", "?") if field else self.known.get(name, "?")

        return postfix(expression, meaning)

    def of(self, body: list[Statement]) -> list[Row]:
        found: list[Row] = []
        for at, statement in enumerate(body):
            if statement.kind == "simple":
                found += self.of_simple(statement.text)
                continue
            if statement.kind == "if" and is_refusal(statement.body) and not statement.otherwise:
                found += [{"refuses": when}] if "?" not in (when := self.condition(statement)).split() else []
                continue
            leaves = statement.kind == "if" and re.match(
                r"continue|return", "".join(it.text for it in statement.body[-1:])
            )
            branches = [statement.body, statement.otherwise + (body[at + 1 :] if leaves else [])]
            then, otherwise = (Loading(self.source, self.known).of(it) for it in branches)
            when = self.condition(statement)
            for name in re.findall(r"text='([\w.]+) [-+*|]?=", repr(branches)):
                self.known[name] = "?"
            if when == "true":
                found += then
            elif when != "false" and (then or otherwise):
                found.append({"when": when, "then": then, "otherwise": otherwise})
            if leaves:
                break
        return found

    def condition(self, statement: Statement) -> str:
        match statement.kind, statement.text:
            case "if", text:
                return self.formula(text)
            case "for", text if found := re.fullmatch(r"\w+ (i|il) = ([^;]+); \1 < ([^;]+); (\+\+\1|\1\+\+)", text):
                counts = {"n_layer_all": "$block_count", "dec_n_layer": "$decoder_block_count"}
                before_end = f"#0 {counts.get(found[3]) or self.formula(found[3])} <"
                return before_end if found[2] == "0" else f"{before_end} #0 {self.formula(found[2])} < not and"
            case "lambda", name if re.search("mtp|nextn", name):
                return "false"
            case "lambda", name if re.search("trunk|load_block$", name):
                return "true"
        return "true" if statement.kind == "block" else "?"

    def of_simple(self, text: str) -> list[Row]:
        for helper in ("create_tensor_qkv", "create_tensor_gate_up_exps"):
            for given in calls(text, helper):
                return self.of_helper(helper, given)
        found = [self.tensor(*it) for it in calls(text, "create_tensor")]
        if assigned := re.fullmatch(r"(?:const )?(?:[\w:]+ [*&]? ?)?([\w.]+) [-+*|]?= (.*)", text):
            is_plain = f"{assigned[1]} = " in text
            held = f"$@{found[0]['name']}" if found else self.formula(assigned[2]) if is_plain else "?"
            self.known[assigned[1]] = held
        # Of `a ? create_tensor(...) : b`, nothing is certain.
        return [it | {"optional": True} for it in found] if "?" in text.split("create_tensor")[0] else found

    def of_helper(self, name: str, given: list[str]) -> list[Row]:
        model = self.source.model
        parameters = [it.split()[-1] for it in next(calls(model, f"llama_model_base::{name}"))]
        known = self.known | {it: self.formula(value) for it, value in zip(parameters[2:-1], given[2:], strict=False)}
        body = function_body(model, f"llama_model_base::{name}") or ""
        body = re.sub(r"\bflags\)", f"{given[-1]})", body)
        return Loading(self.source, known).of([it for it in statements(body) if "TENSOR_SKIP" not in it.text[:20]])

    def tensor(self, name: str, shape: str, flags: str = "0") -> Row:
        constant, *rest = next(calls(name, "tn"), [""])
        suffix = "".join(f".{it[1:-1]}" for it in rest if it.startswith('"'))
        sizes = [self.formula(it) for it in arguments(shape[1:-1])] if shape.startswith("{") else ["?"] * 4
        row: Row = {"name": self.source.names[constant].replace("%d", "{n}") + suffix}
        row["shape"] = ["?" if "?" in size else size for size in sizes]
        return row if flags in REQUIRED else row | {"optional": True}


def pre_tokenizers(source: Source) -> dict[str, Row]:
    text = source.read("llama-vocab.cpp")
    switch = text[text.index("switch (vocab.get_pre_type())") : text.index("std::vector<std::string> regex_exprs;")]
    literal = r'"((?:\\.|[^"\\])*)"'
    patterns: dict[str, list[str | None]] = {}
    for labels, body in re.findall(r"((?:(?:case \w+|default):\s*)+)(.*?)break;", switch, flags=re.DOTALL):
        # Literals side by side are one string.
        strings = [re.findall(literal, it) for it in re.findall(rf"(?:{literal.replace('(', '(?:', 1)}\s*)+", body)]
        found = [IN_CODE.get(it, it) for it in (unescaped("".join(parts)) for parts in strings)]
        for label in re.findall(r"case (\w+)", labels) or ["default"]:
            patterns[label] = [None] if "byte_encode = false" in body else found
    rows: dict[str, Any] = {}
    for names, body in re.findall(
        r'if \(((?:\s*tokenizer_pre == "[^"]+"\s*\|*)+)\s*\)\s*\{([^}]*pre_type[^}]*)\}', text
    ):
        kind = re.findall(r"pre_type\s*=\s*(\w+)", body)[0]
        splits = patterns.get(kind, patterns["default"])
        flags = {flag: True for flag in ("add_bos", "ignore_merges") if re.search(rf"{flag}\s*= true", body)}
        rows |= dict.fromkeys(re.findall(literal, names), flags | {"splits": None if None in splits else splits})
    return rows


def unescaped(literal: str) -> str:
    def character(found: re.Match[str]) -> str:
        code = found[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "r": "\r", "t": "\t"}.get(code, code)

    return re.sub(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|.)", character, literal)


def write(name: str, rows: dict[str, Row]) -> None:
    lines = (f"{key}\t{json.dumps(rows[key], ensure_ascii=False, separators=(',', ':'))}\n" for key in sorted(rows))
    (DATA / name).write_text("".join(lines))


if __name__ == "__main__":
    llama_cpp = Source(Path(sys.argv[1], "src"))
    # mtmd loads projectors, and not llama.cpp's own library.
    models = (path.stem for path in DATA.glob("architectures/*.toml") if "is_projector" not in path.read_text())
    write("loading.tsv", {name: llama_cpp.row(name) for name in models})
    write("pre_tokenizers.tsv", pre_tokenizers(llama_cpp))
