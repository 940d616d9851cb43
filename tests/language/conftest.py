import json
import os
import subprocess
import uuid

import psutil
import pytest
from tiny_models import save_gguf, save_llama


@pytest.fixture
def parity(binary):
    """Runs the command, and checks that it leaves no process."""

    def run(*args, **variables):
        mark = uuid.uuid4().hex
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "MARK": mark} | variables
        done = subprocess.run([binary, "parity", *map(str, args), "--json"], env=environment, capture_output=True)
        assert [it for it in psutil.process_iter(["environ"]) if (it.info["environ"] or {}).get("MARK") == mark] == []
        report = json.loads(done.stdout)
        codes, said = ([it[key] for it in report["findings"]] for key in ("code", "message"))
        failed = {it["source"].partition(".")[0] for it in report["entries"] if it["status"] == "different"}
        return report | {"exit": done.returncode, "codes": codes, "said": " ".join(said), "failed": failed}

    return run


class Llama:
    def __init__(self, folder):
        self.folder, self.model = folder, save_llama(folder)

    def gguf(self, **how):
        return save_gguf(self.model, self.folder, self.folder.parent / f"{uuid.uuid4().hex}.gguf", **how)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Llama(tmp_path_factory.mktemp("llama") / "folder")
