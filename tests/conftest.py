import json
import subprocess
from pathlib import Path

import pytest

from samples import add_samples
from server import Hub

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def binary():
    build = ["cargo", "build", "--locked", "-p", "samemodel", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT).splitlines())
    return next(message["executable"] for message in messages if message.get("executable"))


@pytest.fixture
def hub():
    with Hub() as hub:
        add_samples(hub)
        yield hub
