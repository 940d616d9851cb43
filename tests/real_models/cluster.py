"""Hold one process, parts and Ray to one report, on a published model that three ranks saved and S3 serves.

Run by hand: it downloads 270 MB and writes 1 GB. Needs the libraries of requirements/, and the Python package.
"""

import argparse
import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import boto3
from moto.server import ThreadedMotoServer

import prepare
import samemodel

sys.path += [str(Path(__file__).resolve().parents[1] / name) for name in ("python", "recipes")]
from local_ray import local_ray

Report = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 3
PARTS = 6  # The embedding is a fifth of the model, so it is cut.
EMBEDDING, FLIP = "model.embed_tokens.weight", [47000, 123]
SCALED, ZEROED = "model.layers.9.mlp.up_proj.weight", "model.layers.20.self_attn.o_proj.weight"
SWAPPED = "model.layers.1.mlp.down_proj.weight", "model.layers.28.mlp.down_proj.weight"
FAULTS = {EMBEDDING: "few-elements", SCALED: "scaled", ZEROED: "zeroed"} | dict.fromkeys(SWAPPED, "swapped")


def write_models(folder: Path) -> None:
    """Files are kept small, because moto reads the whole of an object to send any range of it."""
    import torch

    import distributed

    torch.set_num_threads(1)  # The ranks are forked.
    model = prepare.load(MODEL)
    distributed.save(model.state_dict(), folder / "ranks", RANKS, writer={"single_file_per_rank": False})
    model.save_pretrained(folder / "sound", max_shard_size="10MB")
    state = model.state_dict()
    state[EMBEDDING].view(torch.int16)[tuple(FLIP)] ^= 1
    state[SCALED] *= 2
    state[ZEROED].zero_()
    for name, other in zip(SWAPPED, [state[name].clone() for name in reversed(SWAPPED)], strict=True):
        state[name].copy_(other)
    model.save_pretrained(folder / "faulty", max_shard_size="10MB")
    shutil.copy(folder / "sound" / "config.json", folder / "ranks")


@contextlib.contextmanager
def on_s3(folder: Path) -> Iterator[None]:
    """Serve `folder` as s3://models. The environment names the endpoint and the keys, so nothing else is asked."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    settings = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "key-of-the-check",
        "AWS_SECRET_ACCESS_KEY": "secret-of-the-check",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    try:
        with mock.patch.dict(os.environ, settings, clear=True):
            client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
            client.create_bucket(Bucket="models")
            for file in filter(Path.is_file, folder.rglob("*")):
                client.put_object(Bucket="models", Key=file.relative_to(folder).as_posix(), Body=file.read_bytes())
            yield
    finally:
        server.stop()


def three_ways(binary: Path, sides: list[str]) -> dict[str, Report]:
    def run(*args: str | Path) -> bytes:
        return subprocess.run([binary, *args, "--json"], stdout=subprocess.PIPE, check=False).stdout

    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{number}.json") for number in range(1, PARTS + 1)]
        for file in files:
            file.write_bytes(run("compare", *sides, "--part", f"{file.stem}/{PARTS}"))
        texts = {"one process": run("compare", *sides), f"{PARTS} parts": run("merge", *files)}
    texts["Ray"] = samemodel.compare(*sides, cluster="ray").to_json()
    return {way: json.loads(text) | {"command": None} for way, text in texts.items()}


def observe(binary: Path, export: str, verdict: str, faults: dict[str, str]) -> Iterator[tuple[str, bool]]:
    reports = three_ways(binary, ["s3://models/ranks", f"s3://models/{export}"])
    single = reports.pop("one process")
    failed = {entry["export"]: entry for entry in single["entries"] if entry["status"] == "different"}
    yield f"the verdict on {len(single['entries'])} entries is {verdict}", single["verdict"] == verdict
    yield "the causes are those planted", {name: entry.get("cause") for name, entry in failed.items()} == faults
    if EMBEDDING in failed:
        yield "the flipped bit is found in its place", failed[EMBEDDING]["stats"]["first_index"] == FLIP
    for way, report in reports.items():
        yield f"the report from {way} is that of one process", report == single


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("work", type=Path, help="the folder for the files that are made")
    args = parser.parse_args()
    folder, failures = prepare.once(args.work / "cluster", write_models), 0
    with on_s3(folder), local_ray(workers=2):
        for export, verdict, faults in ("sound", "equivalent", {}), ("faulty", "different", FAULTS):
            for claim, holds in observe(args.binary.resolve(), export, verdict, faults):
                print(f"{'ok  ' if holds else 'FAIL'}  {export}: {claim}", flush=True)
                failures += not holds
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
