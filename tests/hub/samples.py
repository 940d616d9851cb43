"""Conversion pull requests made of the committed cases. Run this file to serve them until interrupted."""

import threading
from pathlib import Path

from server import Hub

CASES = Path(__file__).resolve().parents[1] / "cases"
BOTH = CASES / "folders/stale-files/both-agree"
RESHARDED = CASES / "folders/resharded"
CARD_AND_CONFIG = {"README.md": "# A model\n", "config.json": '{"hidden_size": 8}'}
GOOD, TAMPERED = 1, 2


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tampered(safetensors):
    """The same file with one bit of one value changed."""
    position = 8 + int.from_bytes(safetensors[:8], "little") + 42
    return safetensors[:position] + bytes([safetensors[position] ^ 0x40]) + safetensors[position + 1 :]


def add_samples(hub):
    """Add acme/single and acme/sharded, each with the pull requests GOOD and TAMPERED."""
    weights = (BOTH / "model.safetensors").read_bytes()
    single = hub.add("acme/single", CARD_AND_CONFIG | {"pytorch_model.bin": BOTH / "pytorch_model.bin"})
    single.pull_request({"model.safetensors": weights})
    single.pull_request({"model.safetensors": tampered(weights)})
    sharded = hub.add("acme/sharded", CARD_AND_CONFIG | files_of(RESHARDED / "old"))
    sharded.pull_request(files_of(RESHARDED / "new"))
    sharded.pull_request(files_of(RESHARDED / "bad"))
    return single, sharded


if __name__ == "__main__":
    with Hub() as hub:
        add_samples(hub)
        print(f"HF_ENDPOINT={hub.url}", flush=True)
        threading.Event().wait()
