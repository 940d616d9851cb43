"""Keywords, each named after a flag. They become a command line, so the command's own code reads them."""

import difflib
import numbers
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, get_args, get_origin, get_type_hints

Location: TypeAlias = str | os.PathLike[str]
Patterns: TypeAlias = str | Collection[str]
Renames: TypeAlias = str | Collection[str] | Mapping[str, str]


class Output(TypedDict, total=False):
    html: Location | None


class Gate(Output, total=False):
    strict: bool
    require: Literal["identical", "equivalent"] | None


class Receipt(TypedDict, total=False):
    receipt: Location | None


class Tolerance(TypedDict, total=False):
    rtol: float | None
    atol: float | None


class Leniency(TypedDict, total=False):
    allow_cast: bool
    ignore: Patterns | None
    allow_missing: Patterns | None


class Pairing(TypedDict, total=False):
    rules: Location | None
    source_key: str | None
    variant: str | None


class PrOptions(Tolerance, Leniency, Gate, Receipt, total=False):
    pass


class CompareOptions(PrOptions, Pairing, total=False):
    rename: Renames | None
    write_rules: Location | None
    export_key: str | None
    allow_quantized: bool
    adapter: Location | None
    all_files: bool
    weights_only: bool
    ignore_setting: Patterns | None


class ConvertOptions(Pairing, Output, Receipt, total=False):
    dtype: Literal["bf16", "f16", "f32"] | None
    max_shard_size: str | None
    adapter: Location | None
    strict: bool


class MergeOptions(Gate, total=False):
    write_rules: Location | None


class CheckOptions(Output, Receipt, total=False):
    variant: str | None
    strict: bool


class InspectOptions(Output, total=False):
    variant: str | None
    stats: bool


class VerifyOptions(Output, total=False):
    strict: bool


class Running(Tolerance, total=False):
    engine: Literal["onnxruntime", "embedded"] | None


class ParityOptions(Running, Gate, Receipt, total=False):
    ignore: Patterns | None
    text: Location | None
    tokens: int | None
    max_kl: float | None
    trust_remote_code: bool
    timeout: float | None


class UserCommand(Tolerance, Gate, Receipt, total=False):
    ignore: Patterns | None
    saved: str | None
    timeout: float | None
    work_dir: Location | None


class ReloadOptions(UserCommand, total=False):
    id_field: str | None
    field: Patterns | None


class ResumeOptions(UserCommand, total=False):
    start_step: int | None
    assert_: Patterns | None
    allow_missing: Patterns | None
    weights_only: bool
    ignore_setting: Patterns | None


class ExportOptions(Running, Leniency, Pairing, total=False):
    pass


def flags(function: str, known: type, options: Mapping[str, Any]) -> list[str]:
    """`options` as flags. `known` is the class above that gives their names and types."""
    hints, words = get_type_hints(known), []
    for name, value in options.items():
        if name not in hints:
            advice = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, hints, 1))
            raise TypeError(f"{function}() has no option {name!r}.{advice} It takes {', '.join(sorted(hints))}.")
        words += flag(name, value, hints[name])
    return words


def flag(name: str, value: object, hint: Any) -> list[str]:
    word = "--" + name.rstrip("_").replace("_", "-")
    return [word] * switch(name, value) if hint is bool else [f"{word}={text}" for text in values(name, value, hint)]


def command(words: object) -> list[str]:
    if isinstance(words, str) or not isinstance(words, Sequence):
        raise wrong_type("command", "a list of words, since no shell runs it", words)
    return [location("Each word of command", word) for word in words]


def only(known: type, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in get_type_hints(known)}


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, "True or False", value)
    return value


def location(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, "a path or an address", value)
    return os.fsdecode(value)


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}.")


def values(name: str, value: object, hint: Any) -> Iterator[str]:
    """What follows a flag, once for each time that it is to be given."""
    if value is None:
        return
    kinds = {get_origin(kind) or kind for kind in get_args(hint) or [hint]}
    if os.PathLike in kinds:
        yield location(name, value)
    elif float in kinds or int in kinds:
        kind, wanted = (numbers.Real, "a number") if float in kinds else (numbers.Integral, "a whole number")
        if isinstance(value, bool) or not isinstance(value, kind):
            raise wrong_type(name, wanted, value)
        yield str(value)
    elif Mapping in kinds and isinstance(value, Mapping):
        yield from (
            f"{_text(f'A key of {name}', old)}={_text(f'A value of {name}', new)}" for old, new in value.items()
        )
    elif Collection in kinds and isinstance(value, Collection) and not isinstance(value, str | Mapping):
        yield from (_text(f"Each member of {name}", member) for member in value)
    else:
        yield _text(name, value)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    return value
