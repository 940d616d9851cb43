"""Write cases from their recipes. The recipes of an area are in the module of its name."""

import argparse
import contextlib
import importlib
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

from kit import RECIPES, write_json

TESTS = Path(__file__).resolve().parents[1]
LOCAL_PATHS = [str(path).encode() for path in (TESTS.parent, sys.prefix, sys.base_prefix)]

# A process that has used OpenMP's threads hangs when it is forked into ranks.
torch.set_num_threads(1)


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


def write_steps(recipe, folder):
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, folder.name)
        write_case(recipe, copy)
        shutil.copyfile(copy / "case.json", folder / "case.json")


def write_cases(target, steps_only):
    area, _, only = target.partition("/")
    module = importlib.import_module(area.replace("-", "_")).__name__
    recipes = {recipe.__name__.replace("_", "-"): recipe for recipe in RECIPES if recipe.__module__ == module}
    if not only and not steps_only:
        shutil.rmtree(TESTS / "cases" / area, ignore_errors=True)
    for name in [only] if only else recipes:
        (write_steps if steps_only else write_case)(recipes[name], TESTS / "cases" / area / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", metavar="AREA[/CASE]")
    parser.add_argument("--steps-only", action="store_true", help="rewrite case.json, and keep the other files")
    arguments = parser.parse_args()
    for target in arguments.targets:
        write_cases(target, arguments.steps_only)
