import json
import subprocess
from pathlib import Path

import pytest

from samples import add_samples
from server import Hub

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def binary():
    """As `cargo test` builds it, since other features would build it again."""
    build = ["cargo", "test", "--locked", "--no-run", "--test", "cases", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT).splitlines())
    return next(it["executable"] for it in messages if it.get("executable") and it["target"]["kind"] == ["bin"])


@pytest.fixture
def hub():
    with Hub() as hub:
        add_samples(hub)
        yield hub
