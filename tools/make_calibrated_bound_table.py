"""Measure how far calibrated quantisers move weights, and write the bounds that samemodel holds them to.

The work folder is that of tests/real_models/quantized_releases.py. Needs tests/recipes/quantizers.txt.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

TABLE = Path(__file__).resolve().parents[1] / "crates/samemodel-tensor/src/measure/calibrated_bounds.tsv"
METHODS = ("GPTQ,", "AWQ,", "SmoothQuant", "AutoRound", "MSE")
RUN, CLIPPED = 32, 0.5
# The worst of a few million runs says less about a larger model than the mean over a tensor does.
MARGINS = {"largest": 1.5, "run_rms": 1.5, "run_mean": 1.3, "rms": 1.15, "along": 1.2}
NORMS = {"q": "input", "k": "input", "v": "input", "gate": "post_attention", "up": "post_attention"}


def decoded(folder: Path) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each quantised module's weight, as its library decodes it, and the scale of each element."""
    stored = load_file(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    model(torch.tensor([[0]]))  # compressed-tensors decodes at the first call.
    for name, module in model.named_modules():
        if (scales := stored.get(f"{name}.weight_scale")) is not None:
            spread = scales.float().repeat_interleave(module.in_features // scales.shape[1], 1)
            codes = stored.get(f"{name}.weight")
            yield name, module.weight.float() if codes is None else codes * spread, spread
        elif (scales := stored.get(f"{name}.scales")) is not None:
            inputs = len(scales) * settings["group_size"]
            groups = stored.get(f"{name}.g_idx", torch.arange(inputs) // settings["group_size"])
            yield name, module(torch.eye(inputs, dtype=model.dtype)).T.float(), scales.float()[groups].T.abs()


def row_factors(source: Tensor, export: Tensor) -> Tensor:
    """Least squares for each row, repeated without the values that were clipped."""
    kept = torch.ones_like(source)
    for _ in range(3):
        factors = (kept * source * export).sum(1, True) / (kept * source**2).sum(1, True)
        errors = export - factors * source
        kept = (errors**2 <= 2.5**2 * (kept * errors**2).sum(1, True) / kept.sum(1, True)).float()
    return factors


def figures(source: Tensor, export: Tensor, steps: Tensor) -> dict[str, Tensor]:
    values, errors = ((tensor / steps).reshape(-1, RUN) for tensor in (source, export - source))
    is_clipped = (errors * values < 0) & (errors.abs() <= CLIPPED * values.abs())
    kept = torch.where(is_clipped, errors.clamp(-1, 1), errors)
    along = (errors * values).sum(1) ** 2 / (values**2).sum(1).clamp(min=1e-30)
    return {
        "largest": kept.abs().max(),
        "run_rms": kept.square().mean(1).max().sqrt(),
        "run_mean": kept.mean(1).abs().max(),
        "rms": errors.square().mean().sqrt(),
        "along": (along.mean() / RUN).sqrt(),
    }


def worst_figures(source: dict[str, Tensor], folder: Path) -> dict[str, float]:
    stored, worst, rows = load_file(folder / "model.safetensors"), dict.fromkeys(MARGINS, 0.0), torch.ones(1, 1)
    for name, export, steps in sorted(decoded(folder), key=lambda found: found[0].replace("down", "~")):
        layer, _, role = name.removesuffix("_proj").rsplit(".", 2)
        expected = source[f"{name}.weight"].float()
        if role in NORMS:
            norm = f"{layer}.{NORMS[role]}_layernorm.weight"
            expected = expected * (source[norm].float() / stored[norm].float())
        if "AWQ" in folder.name and role in ("up", "down"):
            rows = row_factors(expected, export) if role == "up" else 1 / rows.T
            expected = expected * rows
        for key, value in figures(expected, export, steps).items():
            worst[key] = max(worst[key], value.item())
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    source, lines = load_file(work / "source/model.safetensors"), ["\t".join(["method", *MARGINS])]
    for folder in sorted(folder for folder in work.iterdir() if any(method in folder.name for method in METHODS)):
        with torch.no_grad():
            worst = worst_figures(source, folder)
        print(f"| {folder.name} | {' | '.join(f'{value:.2f}' for value in worst.values())} |", flush=True)
        lines.append("\t".join([folder.name, *(f"{value * MARGINS[key]:.3g}" for key, value in worst.items())]))
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
