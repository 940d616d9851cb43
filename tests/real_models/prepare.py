"""Published models, and files made from them by the real libraries. Each is made once and then reused."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub

GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
WHISPER = "openai/whisper-tiny"
VIT = "google/vit-base-patch16-224"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
#: Saved by old releases, some with buffers that today's drop.
OLD_MODELS = [GPT2, BERT, WHISPER, VIT, MINILM]

PACKAGE_FILES = ["model.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]

# Where one bit is flipped: a tensor's name and an index into it.
GPT2_FLIP = ("transformer.h.7.mlp.c_fc.weight", (321, 1234))
LARGE_FLIP = ("copies.8.transformer.h.11.mlp.c_proj.weight", (3071, 767))


@functools.cache
def published(repo: str) -> Path:
    """The model's snapshot in the Hub cache, whose files are symlinks."""
    return Path(
        huggingface_hub.snapshot_download(
            repo, allow_patterns=PACKAGE_FILES, ignore_patterns=["onnx/*", "openvino/*", "coreml/*", "runs/*"]
        )
    )


def once(path: Path, write: Callable[[Path], object]) -> Path:
    """Stage the file or folder, so that an interrupted run leaves nothing to be reused."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            write(Path(staging, path.name))
            shutil.move(Path(staging, path.name), path)
    return path


# torch and transformers are imported where they are used: a run that reuses every file then starts at once.
def load(repo: str) -> Any:
    import transformers

    architecture = transformers.AutoConfig.from_pretrained(published(repo)).architectures[0]
    return getattr(transformers, architecture).from_pretrained(published(repo))


def save(state: dict[str, Any], path: Path) -> None:
    import safetensors.torch
    import torch

    if path.suffix == ".pt":
        torch.save(state, path)
    else:
        safetensors.torch.save_file({name: value.contiguous() for name, value in state.items()}, path)


def flipped(state: dict[str, Any], name: str, index: tuple[int, int]) -> dict[str, Any]:
    import torch

    changed = state[name].clone()
    changed.view(torch.int32)[index] ^= 1
    return state | {name: changed}


def state_dict(work: Path, repo: str) -> Path:
    return once(work / f"{Path(repo).name}.pt", lambda path: save(load(repo).state_dict(), path))


def gpt2_with_flipped_bit(work: Path) -> Path:
    return once(work / "gpt2-flipped.pt", lambda path: save(flipped(load(GPT2).state_dict(), *GPT2_FLIP), path))


def large_pair(work: Path) -> Path:
    """Nine copies of GPT-2, 4.2 GiB, as `large.safetensors` and, with one bit flipped past 4 GiB, `flipped.pt`."""

    def write(folder: Path) -> None:
        weights = load(GPT2).state_dict()
        del weights["lm_head.weight"]
        state = {f"copies.{n}.{name}": value.clone() for n in range(9) for name, value in weights.items()}
        folder.mkdir()
        save(state, folder / "large.safetensors")
        save(flipped(state, *LARGE_FLIP), folder / "flipped.pt")

    return once(work / "large", write)


def gpt2_port(work: Path) -> Path:
    """GPT-2 as a port would hold it: new names, Linear in place of Conv1D, and separate Q, K and V."""

    def write(path: Path) -> None:
        gpt2 = load(GPT2).transformer
        port = {"tokens.table": gpt2.wte.weight, "positions.table": gpt2.wpe.weight}
        norms = {"final_norm": gpt2.ln_f}
        linears = {}
        for n, block in enumerate(gpt2.h):
            norms |= {f"blocks.{n}.attention_norm": block.ln_1, f"blocks.{n}.ffn_norm": block.ln_2}
            fused = block.attn.c_attn
            for part, weight, bias in zip("qkv", fused.weight.chunk(3, 1), fused.bias.chunk(3), strict=True):
                linears[f"blocks.{n}.attention.{part}"] = (weight, bias)
            whole = {"attention.out": block.attn.c_proj, "ffn.up": block.mlp.c_fc, "ffn.down": block.mlp.c_proj}
            linears |= {f"blocks.{n}.{part}": (layer.weight, layer.bias) for part, layer in whole.items()}
        for name, norm in norms.items():
            port |= {f"{name}.weight": norm.weight, f"{name}.bias": norm.bias}
        for name, (weight, bias) in linears.items():
            port |= {f"{name}.weight": weight.t(), f"{name}.bias": bias}
        save({name: value.detach().clone() for name, value in port.items()}, path)

    return once(work / "gpt2-port.safetensors", write)


def saved_again(work: Path, repo: str, processor: str) -> Path:
    """The package as the installed transformers writes it; `processor` names the Auto class for its inputs."""

    def write(folder: Path) -> None:
        import transformers

        if processor == "SentenceTransformer":
            import sentence_transformers

            sentence_transformers.SentenceTransformer(str(published(repo))).save(str(folder), create_model_card=False)
            return
        load(repo).save_pretrained(folder)
        getattr(transformers, processor).from_pretrained(published(repo)).save_pretrained(folder)

    return once(work / "saved-again" / Path(repo).name, write)
