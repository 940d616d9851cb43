"""What every recipe shares: the registry, the steps of a case, a small model, and file writers."""

import json
import shutil
import zipfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

RECIPES = []

PAIR = "compare a.pt b.safetensors"
PASSES = ["identical", "equivalent"]
FAILS = ["different", "broken"]
MISSING, EXTRA, IGNORED = ({"status": status} for status in ("missing", "extra", "ignored"))


def case(recipe):
    """Register a recipe. It writes its files into the current folder and yields steps."""
    RECIPES.append(recipe)
    return recipe


def step(line, exit, verdict=None, **expected):
    return {"args": line.split(), "exit": exit, **({"verdict": verdict} if verdict else {}), **expected}


def identical(count, line=PAIR):
    return step(line, 0, "identical", counts={"compared": count})


def passes(line, **expected):
    return step(line, 0, PASSES, **expected)


def both_ways(one, other, *outcome, **expected):
    return (step(f"compare {a} {b}", *outcome, **expected) for a, b in ((one, other), (other, one)))


def refused(line, *says, **expected):
    """For input that may fairly be called either damaged or beyond a limit."""
    return step(line, [1, 2], ["broken", "error"], says=list(says), **expected)


def differs(cause=None, **stats):
    return {"status": "different", **({"cause": cause} if cause else {}), **({"stats": stats} if stats else {})}


def equivalent(*via):
    return {"status": "equivalent", "via": list(via)}


class Net(nn.Module):
    """Eleven state entries: an embedding, two blocks, a BatchNorm and a head."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.norm = nn.BatchNorm1d(8, affine=False)
        self.out = nn.Linear(8, 6)
        self.head = nn.Linear(8, 20, bias=False)
        self.norm(torch.randn(5, 8))


def weights():
    return {name: value.clone() for name, value in Net().state_dict().items()}


def tensors(names="fc1.weight fc2.weight fc3.weight", shape=(3, 4)):
    """A smaller state than `weights`, for cases with many files."""
    return {name: torch.randn(shape) for name in names.split()}


def nudged(tensor, index=0):
    """A copy in which the element at a row-major position is larger by one."""
    copy = tensor.detach().contiguous().clone()
    copy.view(-1)[index] += 1
    return copy


def without(state, *names):
    return {name: value for name, value in state.items() if name not in names}


def prefixed(state, prefix):
    return {prefix + name: value for name, value in state.items()}


def cast(state, dtype):
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in state.items()}


def with_folder(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_json(path, value):
    with_folder(path).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, edit):
    value = read_json(path)
    edit(value)
    write_json(path, value)


def copy_of(path):
    """Copy a file or a folder, since a path cannot be compared with itself."""
    copy = f"copy-of-{path}"
    (shutil.copytree if Path(path).is_dir() else shutil.copy)(path, copy)
    return copy


def as_saved_on_windows(path):
    """Give a text file a BOM and CRLF."""
    Path(path).write_text(Path(path).read_text(), encoding="utf-8-sig", newline="\r\n")


def save_st(state, path="b.safetensors", metadata=None):
    plain = {n: v.detach().resolve_conj().resolve_neg().contiguous().clone() for n, v in state.items()}
    save_file(plain, with_folder(path), metadata or {"format": "pt"})


def save_pair(source, export):
    torch.save(source, "a.pt")
    save_st(export)


def save_shards(state, folder, count, stem="model", suffix="safetensors"):
    weight_map = {}
    for i in range(count):
        name = f"{stem}-{i + 1:05}-of-{count:05}.{suffix}"
        part = dict(list(state.items())[i::count])
        (save_st if suffix == "safetensors" else torch.save)(part, with_folder(f"{folder}/{name}"))
        weight_map |= dict.fromkeys(part, name)
    size = sum(value.nbytes for value in state.values())
    write_json(f"{folder}/{stem}.{suffix}.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map})


def rezip(path, edit=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """Rewrite a zip member by member; `edit` returns the new bytes, or None to drop one."""
    with zipfile.ZipFile(path) as old:
        members = [(name, edit(name, old.read(name))) for name in old.namelist()]
    with zipfile.ZipFile(path, "w") as new:
        for name, data in members:
            if data is not None:
                new.writestr(zipfile.ZipInfo(name), data, compression)


def save_deflated(state, path):
    """Keeps a large, repetitive tensor small in the repository."""
    torch.save(state, path)
    rezip(path, compression=zipfile.ZIP_DEFLATED)
