"""Write cases from their recipes: make.py AREA[/CASE]... The recipes of an area are in the module of its name."""

import contextlib
import importlib
import shutil
import sys
import zipfile
from pathlib import Path

import torch

from kit import RECIPES, write_json

TESTS = Path(__file__).resolve().parents[1]
LOCAL_PATHS = [str(path).encode() for path in (TESTS.parent, sys.prefix, sys.base_prefix)]


def contents(file):
    yield file.read_bytes()
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        yield from map(archive.read, archive.namelist())


def refuse_local_paths(folder):
    """Exporters like to record stack traces, which would put the maker's folders into the repository."""
    for file in filter(Path.is_file, folder.rglob("*")):
        if any(path in data for data in contents(file) for path in LOCAL_PATHS):
            sys.exit(f"{file} holds a path of this machine")


def write_case(recipe, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        torch.manual_seed(sum(folder.name.encode()))
        steps = list(recipe())
        write_json("case.json", {"about": " ".join(recipe.__doc__.split()), "steps": steps})
    refuse_local_paths(folder)


def write_cases(target):
    area, _, only = target.partition("/")
    module = importlib.import_module(area.replace("-", "_")).__name__
    recipes = {recipe.__name__.replace("_", "-"): recipe for recipe in RECIPES if recipe.__module__ == module}
    if not only:
        shutil.rmtree(TESTS / "cases" / area, ignore_errors=True)
    for name in [only] if only else recipes:
        write_case(recipes[name], TESTS / "cases" / area / name)


if __name__ == "__main__":
    for target in sys.argv[1:] or sys.exit(__doc__):
        write_cases(target)
