"""Records which tensors each class of the installed transformers and diffusers needs, and how their loaders rename.

    python tools/make_class_tables.py            # over an hour on two cores
    python tools/make_class_tables.py llama t5   # renews the rows of these model types or diffusers classes
    python tools/make_class_tables.py diffusers  # or of all its classes

Each class is built on the meta device, from a config whose values remember the arithmetic done with them. It is built
again with other sizes, with one key changed for each choice that the constructor made, and with each word that chooses
a module. What those runs do not settle becomes `?`. A class that cannot be built is printed, and gets no row.

Each line of a table is a name, a tab and JSON, sorted by name. `loaders/tables.rs` has the fields:

    types        a model_type's classes, what each Auto class builds, and every config key that its code may read
    classes      a class's root module, prefix, ties, conversions and words, and the names that it may lack or drops
    modules      a module's members, under their hash, so that classes share rows
    conversions  transformers' renames, and their operations

Sizes, counts and conditions are postfix formulas, such as `$num_attention_heads $head_dim *`; see `loaders/formula.rs`.
"""

import json
import logging
import multiprocessing
import os
import sys
import warnings
from pathlib import Path
from typing import Any

# A few default configs would otherwise fetch a backbone's config.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch

import class_probes
import diffusers_classes
import transformers_classes

TABLES = Path(__file__).resolve().parents[1] / "crates/samemodel-core/data"
Tables = dict[str, dict[str, Any]]


def tables_of(name: str) -> Tables:
    warnings.simplefilter("ignore")
    library = diffusers_classes if name in diffusers_classes.names() else transformers_classes
    tables: Tables = {"modules": {}, "classes": {}, "types": {}, "untraced": {}}
    library.add_rows(name, tables)
    return tables


def lines(rows: dict[str, Any]) -> str:
    return "".join(f"{name}\t{json.dumps(rows[name], separators=(',', ':'))}\n" for name in sorted(rows))


def stored(table: str) -> dict[str, Any]:
    rows = (line.split("\t", 1) for line in (TABLES / f"{table}.tsv").read_text(encoding="utf-8").splitlines())
    return {name: json.loads(row) for name, row in rows}


def in_use(modules: dict[str, Any], members: list[Any]) -> dict[str, Any]:
    used: dict[str, Any] = {}
    for member in members:
        if isinstance(member, dict):
            members.extend(member[key] for key in ("is", "each", "usual", "other") if key in member)
        elif isinstance(member, str) and member in modules and member not in used:
            used[member] = modules[member]
            members.extend(used[member].values())
    return used


def main() -> None:
    logging.disable(logging.CRITICAL)
    # Tensors that still come out in another dtype are those that the loader does not cast.
    torch.set_default_dtype(torch.bfloat16)
    torch.set_num_threads(1)
    class_probes.keep_formulas_of_parameters()
    transformers_classes.trace_configs()
    names = [it for word in sys.argv[1:] for it in (diffusers_classes.names() if word == "diffusers" else [word])]
    tables = {table: stored(table) if names else {} for table in ("modules", "classes", "types")}
    tables["conversions"] = transformers_classes.conversions()
    with multiprocessing.get_context("fork").Pool() as pool:
        for found in pool.imap(tables_of, names or [*transformers_classes.names(), *diffusers_classes.names()]):
            for table, rows in found.items():
                tables.setdefault(table, {}).update(rows)
    print(lines(tables.pop("untraced")), end="")
    tables["types"]["*"] = {"reads": transformers_classes.keys_that_shared_code_reads()}
    tables["modules"] = in_use(tables["modules"], [row["tensors"] for row in tables["classes"].values()])
    for table, rows in tables.items():
        (TABLES / f"{table}.tsv").write_text(lines(rows), encoding="utf-8", newline="\n")
        print(f"{table}: {len(rows)} rows")


if __name__ == "__main__":
    main()
