"""The commands, as functions."""

from collections.abc import Sequence
from typing import Literal, Unpack

from . import _live, _native, _options, _ray
from ._live import Model
from ._options import (
    CheckOptions,
    CompareOptions,
    ConvertOptions,
    InspectOptions,
    Location,
    MergeOptions,
    PrOptions,
    ReloadOptions,
    ResumeOptions,
    VerifyOptions,
    flags,
)
from ._report import Report, concluded


def run(command: str, flags: Sequence[_live.Word], *arguments: _live.Word) -> _native.Report:
    return _native.run(["samemodel", command, *flags, "--", *arguments])


def compare(
    source: Model,
    export: Model,
    *,
    allow_missing_frozen: bool = False,
    cluster: Literal["ray"] | None = None,
    cluster_parts: int | None = None,
    part: str | None = None,
    **options: Unpack[CompareOptions],
) -> Report:
    """Does the export hold the same weights as the source, and, for two folders, the same settings?

    Each side is a path, an address such as `hf://owner/name`, an `nn.Module`, a state dict, or a nested dict of torch
    or NumPy arrays and plain values. `options` are the flags of `samemodel compare`, as in `ignore=["*.inv_freq"]`.
    With `allow_missing_frozen`, the export may lack each of the source's modules whose parameters are all frozen.

    `cluster="ray"` shares the work on saved models among `cluster_parts` Ray tasks, by default four for each node.
    `part="2/4"` does one share, for another scheduler: its report is no verdict, but its JSON is an input of `merge`.

    Raises `Error` when there is no verdict.
    """
    words = flags("compare", CompareOptions, options)
    frozen = _options.switch("allow_missing_frozen", allow_missing_frozen)
    if cluster is not None or cluster_parts is not None or part is not None:
        saved = _ray.saved_sides(source, export, frozen)
        if cluster is None and cluster_parts is None:
            return concluded(run("compare", words + _options.flag("part", part, str), *saved))
        if cluster != "ray" or part is not None:
            raise ValueError(f'Give cluster="ray" without part, or part alone; not {cluster=} and {part=}.')
        return concluded(_ray.compare(saved, cluster_parts, options))
    sides = _live.lend_pair(source, export, options.get("variant"), allow_missing_frozen=frozen)
    return concluded(run("compare", words, *(side.word for side in sides)))


def assert_same(
    source: Model, export: Model, *, allow_missing_frozen: bool = False, **options: Unpack[CompareOptions]
) -> Report:
    """As `compare`, but raise AssertionError with the report's text unless it passes."""
    __tracebackhide__ = True
    if not (report := compare(source, export, allow_missing_frozen=allow_missing_frozen, **options)):
        raise AssertionError(str(report))
    return report


def convert(source: Location, out: Location, **options: Unpack[ConvertOptions]) -> Report:
    """Write `source` as safetensors. `out` appears only once it has been read back and has passed.

    `out` is one file if it ends in `.safetensors`, and otherwise a folder. `options` are the flags of
    `samemodel convert`.
    """
    paths = _options.location("source", source), _options.location("out", out)
    return concluded(run("convert", flags("convert", ConvertOptions, options), *paths))


def merge(*parts: Location, **options: Unpack[MergeOptions]) -> Report:
    """What is the verdict of a comparison that ran in parts? Give the file that holds each part's JSON report."""
    files = [_options.location("Each part", part) for part in parts]
    return concluded(run("merge", flags("merge", MergeOptions, options), *files))


def check(model: Model, **options: Unpack[CheckOptions]) -> Report:
    """Is this one model whole and consistent? `options` are the flags of `samemodel check`."""
    words = flags("check", CheckOptions, options)
    location = _live.lend("model", model)
    return concluded(run("check", words, location))


def inspect(model: Model, **options: Unpack[InspectOptions]) -> Report:
    """What is in this model? The answer is the report's `contents`. `options` are the flags of `samemodel inspect`."""
    words = flags("inspect", InspectOptions, options)
    location = _live.lend("model", model)
    return concluded(run("inspect", words, location))


def pr(repository: str, number: int | None = None, **options: Unpack[PrOptions]) -> Report:
    """Is this Hugging Face conversion pull request safe to merge?

    Give `owner/name` and the number, or the pull request's address. `options` are the flags of `samemodel pr`.
    """
    arguments = [_options.location("repository", repository), *_options.values("number", number, int)]
    return concluded(run("pr", flags("pr", PrOptions, options), *arguments))


def reload(model: Location, expect: Location, command: Sequence[Location], **options: Unpack[ReloadOptions]) -> Report:
    """Does a fresh process give the predictions that are saved in `expect`?

    `command` loads `{model}` and writes its predictions into `{out}`. `options` are the flags of `samemodel reload`.
    """
    words = [f"--model={_options.location('model', model)}", f"--expect={_options.location('expect', expect)}"]
    return concluded(run("reload", words + flags("reload", ReloadOptions, options), *_options.command(command)))


def resume(
    from_: Location | None,
    command: Sequence[Location],
    *,
    steps: int,
    stop_after: int,
    **options: Unpack[ResumeOptions],
) -> Report:
    """Does interrupted training end where uninterrupted training does?

    `command` trains from the checkpoint `from_`, or from nothing if that is None. It holds placeholders such as
    `{checkpoint}`, `{steps}` and `{out}`. `options` are the flags of `samemodel resume`, with `assert_` for
    `--assert`.
    """
    words = _options.flag("from_", from_, Location) + flags("resume", ResumeOptions, options)
    words += _options.flag("steps", steps, int) + _options.flag("stop_after", stop_after, int)
    return concluded(run("resume", words, *_options.command(command)))


def verify(receipt: Location, model: "Model | None" = None, **options: Unpack[VerifyOptions]) -> Report:
    """Is this still the model that passed? Without `model`, the files that the receipt names are checked.

    `options` are the flags of `samemodel verify`.
    """
    words, path = flags("verify", VerifyOptions, options), _options.location("receipt", receipt)
    if model is None:
        return concluded(run("verify", words, path))
    # A transformers model is the same model in either of its forms.
    for form in _live.forms_of(model):
        location = _live.lend("model", form)
        if (report := run("verify", words, path, location)).verdict != "different":
            break
    return concluded(report)
