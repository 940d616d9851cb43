"""`pr` on what the Hub's conversion would write for published models, served by a loopback Hub."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import prepare

sys.path.append(str(Path(__file__).resolve().parents[1] / "hub"))

from server import Hub


def converted(work, repo):
    """A pickle with the published tensors, old buffers and tied names included, and its conversion."""

    def write(folder):
        import torch
        from safetensors.torch import _remove_duplicate_names, load_file, save_file

        model, state = prepare.load(repo), load_file(prepare.published(repo) / "model.safetensors")
        state = {name: tensor.clone() for name, tensor in state.items()}
        for tied, kept in model.all_tied_weights_keys.items():
            kept = kept if kept in state else kept.removeprefix(f"{model.base_model_prefix}.")
            state[tied] = state[kept]
        folder.mkdir()
        torch.save(state, folder / "pytorch_model.bin")
        # The conversion keeps one name of each storage, if it can not a tied one, and records the others.
        groups = _remove_duplicate_names(state, discard_names=list(type(model)._tied_weights_keys or ()))
        dropped = {name: kept for kept, names in groups.items() for name in names}
        kept = {name: tensor.contiguous() for name, tensor in state.items() if name not in dropped}
        save_file(kept, folder / "model.safetensors", {"format": "pt"} | dropped)

    return prepare.once(work / "converted" / Path(repo).name, write)


def hub_conversions(trial):
    with Hub() as hub, tempfile.TemporaryDirectory() as home:
        for repo in prepare.OLD_MODELS:
            folder, root = converted(trial.work, repo), prepare.published(repo)
            files = {str(it.relative_to(root)): it for it in root.rglob("*.*") if it.suffix != ".safetensors"}
            hub.add(repo, files | {"pytorch_model.bin": folder / "pytorch_model.bin"})
            number = hub.repositories[repo].pull_request({"model.safetensors": folder / "model.safetensors"})
            command = [trial.binary, "pr", repo, str(number), "--json"]
            done = subprocess.run(command, env=hub.environment(Path(home)), stdout=subprocess.PIPE, check=False)
            errors = [it["message"] for it in json.loads(done.stdout)["findings"] if it["severity"] == "error"]
            yield repo, (done.returncode, errors), (0, [])
