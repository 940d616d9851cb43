"""The parts of a comparison as Ray tasks. Ray places them, and runs again any whose worker or node is lost."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import _extras, _native, _options

# Two at once keep a node busy while one plans, and four lose little when a node does.
PARTS_AT_ONCE_PER_NODE = 2
PARTS_PER_NODE = 4
RETRIES = 3
FAULTS_THAT_MAY_PASS = {"io", "network"}
LOCATIONS = {"adapter", "rules"}


class SetbackError(Exception):
    """Holds the report of a part that may do better on another try."""


def saved_sides(source: object, export: object, allow_missing_frozen: bool) -> list[str]:
    """Parts run in other processes, which cannot see this one's memory."""
    for name, side in ("source", source), ("export", export):
        if not isinstance(side, str | os.PathLike):
            raise TypeError(
                f"To be compared in parts, the {name} must be a path or an address that every node can read, not a "
                f"live {type(side).__name__}. Save it first, or leave out cluster and part to compare it here."
            )
    if allow_missing_frozen:
        raise TypeError("allow_missing_frozen needs a live module, which parts cannot read. Use allow_missing.")
    return [_from_anywhere(side) for side in (source, export)]


def compare(sides: list[str], parts: int | None, options: Mapping[str, Any]) -> _native.Report:
    if parts is not None and int(*_options.values("cluster_parts", parts, int)) < 1:
        raise ValueError(f"cluster_parts must be at least 1, not {parts}.")
    if options.get("receipt") is not None:
        raise ValueError("A receipt needs a hash of the whole model, which parts do not make. Leave out cluster.")
    for_merge = _options.only(_options.MergeOptions, options)
    for_parts = {
        name: _from_anywhere(value) if name in LOCATIONS and value is not None else value
        for name, value in options.items()
        if name not in for_merge
    }
    merge_flags, part_flags = (_options.flags("compare", _options.CompareOptions, it) for it in (for_merge, for_parts))
    with tempfile.TemporaryDirectory(prefix="samemodel-") as folder:
        files = _run_parts([*part_flags, "--", *sides], parts, Path(folder))
        return _native.run(["samemodel", "merge", *merge_flags, "--", *map(str, files)])


def _from_anywhere(location: Any) -> str:
    """A worker's current folder is not ours."""
    text = os.fsdecode(location)
    return text if "://" in text else str(Path(text).absolute())


def _run_parts(words: list[str], count: int | None, folder: Path) -> list[Path]:
    ray = _connected()
    cpus = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")] or [1]
    count = count or PARTS_PER_NODE * len(cpus)
    task = ray.remote(_run_part).options(
        num_cpus=max(1, min(cpus) // PARTS_AT_ONCE_PER_NODE),
        scheduling_strategy="SPREAD",
        max_retries=RETRIES,
        retry_exceptions=[SetbackError],
    )
    files = [folder / f"part-{number}.json" for number in range(1, count + 1)]
    pending = {task.remote([f"--part={number}/{count}", *words]): file for number, file in enumerate(files, 1)}
    try:
        while pending:
            (done,), _ = ray.wait(list(pending))
            try:
                report = ray.get(done)
            except SetbackError as error:
                # Ray wraps it. `merge` says what went wrong.
                report = getattr(error, "cause", error).args[0]
            pending.pop(done).write_text(report, encoding="utf-8")
    finally:
        for left in pending:
            ray.cancel(left)
    return files


def _connected() -> Any:
    _extras.require('cluster="ray"', "ray", "ray")
    import ray

    if not ray.is_initialized():
        # Left to itself Ray would start here, where parts gain nothing, and listen on the network.
        if not os.environ.get("RAY_ADDRESS"):
            raise RuntimeError('cluster="ray" needs a Ray cluster. Call ray.init(...) first, or set RAY_ADDRESS.')
        ray.init()
    return ray


def _run_part(words: list[str]) -> str:
    report = _native.run(["samemodel", "compare", *words])
    text = report.render("json")
    if report.verdict == "error" and any(it["code"] in FAULTS_THAT_MAY_PASS for it in json.loads(text)["findings"]):
        raise SetbackError(text)
    return text
