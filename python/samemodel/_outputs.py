"""Where `record` and `export_onnx` may write. Each replaces only what it wrote itself."""

from __future__ import annotations

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from . import _native

#: The entry of an ONNX model's metadata by which `export_onnx` knows its own.
MARK = "written_by", "samemodel.export_onnx"


def staging(destination: Path) -> tempfile.TemporaryDirectory[str]:
    """A folder from which a file can replace `destination` in one step."""
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Give the path of the file to write.")
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"The folder {destination.parent} does not exist.")
    return tempfile.TemporaryDirectory(prefix=".samemodel-", dir=destination.parent)


def side_file(model: Path) -> Path:
    return model.with_name(model.name + ".data")


def claim_for_recording(path: Path) -> None:
    if _holds_something(path):
        listing = _native.run(["samemodel", "inspect", "--", str(path)])
        names = [it["name"] for it in json.loads(listing.render("json")).get("contents", [])]
        if not (listing.passed and names and all(re.match(r"\d+\.(input|output)\.", name) for name in names)):
            raise _refusal(path, "it exists and is not a recording")


def claim_for_onnx(path: Path, weights: object) -> None:
    model = _own_onnx(path) if _holds_something(path) else None
    if model is None and _holds_something(path):
        raise _refusal(path, "it exists and is not a model that export_onnx wrote")
    if model is not None and isinstance(weights, str | Path) and Path(weights).exists() and path.samefile(weights):
        raise _refusal(path, "it is also the input `weights`")


def claim_side_file(path: Path) -> None:
    """A side file is replaced only together with the model whose weights it holds."""
    model = _own_onnx(path) if _holds_something(path) else None
    places = {entry.value for it in (model.graph.initializer if model else ()) for entry in it.external_data}
    if _holds_something(side_file(path)) and side_file(path).name not in places:
        raise _refusal(side_file(path), "it exists and is not the side file of a model that export_onnx wrote")


def _own_onnx(path: Path) -> Any | None:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        return None
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return None
    return model if any((it.key, it.value) == MARK for it in model.metadata_props) else None


def _holds_something(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _refusal(path: Path, why: str) -> FileExistsError:
    return FileExistsError(f"{path} cannot be written: {why}. Choose another path, or delete the file.")
