"""Measure what each ggml type can reach, and write the table that --allow-quantized judges by.

    python tools/make_error_bound_table.py PATH/libggml-base.so

docs/quantized.md defines the figures, and `measure/error_bound.rs` computes the same ones. The quantisers run, with and
without an importance matrix, on:

- 32 rows of every linear layer (8 for codebook types) of `MODELS`, among them the three with the largest outliers.
  Importance is measured on 256 tokens of text.
- Normal, uniform and Student's t weights at scales from 1e-6 to 30. All but the codebook types also get sparse,
  positive, ternary and constant rows.

Every other row passes through bf16 first, as in a two-step conversion. Each bound is the worst figure seen, times:

    1.05  `largest` of a type that only rounds, which has a hard limit
    1.2   a tensor's means
    1.3   a block's other figures
    1.7   the least slope of a codebook type
    2     a block's figures, with a stated importance matrix
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

import ggml
from ggml import Array, Ggml, Sample

TABLE = Path(__file__).resolve().parents[1] / "crates/samemodel-tensor/src/measure/error_bounds.tsv"
MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
]
COLUMNS = "type weighted clips floor least_slope rms largest slope gain mean_rms mean_slope mean_gain"
ROWS, CODEBOOK_ROWS = 32, 8
PEAK_RUN, CLIP_RUN = 32, 16

# The largest number by which a block's f16 scale is multiplied. Half of f16's smallest step, times this, is the floor.
MULTIPLIERS = {
    "Q8_0": 127, "TQ1_0": 1, "TQ2_0": 1, "Q1_0": 128, "Q5_1": 32, "Q5_0": 16, "Q4_1": 16, "Q4_0": 8, "IQ4_NL": 127,
    "Q6_K": 4096, "Q5_K": 2016, "Q4_K": 1008, "IQ4_XS": 4064, "Q3_K": 128, "Q2_K": 60, "IQ3_S": 465, "IQ3_XXS": 481,
    "IQ2_S": 167, "IQ2_XS": 167, "IQ2_XXS": 167, "IQ1_S": 17, "IQ1_M": 17,
}  # fmt: skip
FLOORS = {kind: factor * 2.0**-25 for kind, factor in MULTIPLIERS.items()} | {"MXFP4": 1e-15, "NVFP4": 6 * 2.0**-10}

# Where a type only rounds, its largest error has a hard limit, which the samples come close to.
ROUNDING_MARGIN, MARGIN, TENSOR_MARGIN = 1.05, 1.3, 1.2
# With an importance matrix, the worst blocks of the finer types lie far out, so more of them are unseen.
FINE_TYPES, FINE_MARGIN = [*ggml.LEGACY, "Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q3_K"], 2.0
# Likewise for how little of a block with an outlier a codebook may keep.
CODEBOOK_MARGIN = 1.7


def synthetic(kind: str) -> Iterator[Sample]:
    random, shape = np.random.default_rng(0), (16 if kind in ggml.CODEBOOKS else 64, 512)
    for scale, spread in [(1e-6, 1), (1e-4, 1), (1e-3, 2), (0.02, 0), (0.02, 2), (1, 1), (30, 0.5)]:
        normal = random.normal(size=shape)
        kinds = {
            "normal": normal,
            "uniform": random.uniform(-1, 1, shape),
            "heavy-tailed": random.standard_t(3, shape),
            "spiky": random.standard_t(1.5, shape),
        }
        # The codebooks hold no such patterns, and come out further from them than zeros would.
        if kind not in ggml.CODEBOOKS:
            kinds |= {
                "sparse": normal * (random.random(shape) < 0.1),
                "positive": 1 + normal / 10,
                "ternary": random.integers(-1, 2, shape).astype(np.float64),
                "constant": normal[:, :1].repeat(shape[1], 1),
            }
        for rows in kinds.values():
            importance = np.exp(random.normal(size=shape[1]) * spread).astype(np.float32)
            yield Sample((rows * scale).clip(-2000, 2000).astype(np.float32), importance)


def clipped(source: Array, export: Array) -> Array:
    """The source, with what lies beyond the export's extremes in each run drawn in to them."""
    runs, stored = source.reshape(-1, CLIP_RUN), export.reshape(-1, CLIP_RUN)
    least = abs(runs).mean(1, keepdims=True)
    low, high = np.minimum(stored.min(1, keepdims=True), -least), np.maximum(stored.max(1, keepdims=True), least)
    return runs.clip(low, high).reshape(source.shape)


def figures(source: Array, target: Array, export: Array, floor: float) -> Array:
    """For each block: its root-mean-square error, its largest error, the slope and the gain."""
    peaks = abs(source).reshape(len(source), -1, PEAK_RUN).max(2).clip(min=1e-18)
    peak, error = peaks.max(1), export - target
    rms = (np.sqrt((error**2).mean(1)) - floor).clip(min=0) / np.sqrt((peaks**2).mean(1))
    largest = (abs(error).max(1) - floor).clip(min=0) / peak
    product, doubt = (target * export).sum(1), 2 * floor / peak
    ratios = [product / (values**2).sum(1).clip(min=1e-37) for values in (export, target)]
    return np.stack([rms, largest, *(np.where(doubt >= 1, 1, np.clip(1, it - doubt, it + doubt)) for it in ratios)])


def widened(ratio: float, margin: float, least: float) -> float:
    """A bound beyond `ratio`, which lies on the side of 1 that the sign of `least` gives."""
    ratio = max(ratio, 1 + least) if least > 0 else min(ratio, 1 + least)
    return float(1 + (ratio - 1) * margin if ratio > 1 else ratio**margin)


def row(kind: str, trials: list[tuple[Array, Array]], may_clip: bool, margin: float) -> list[float]:
    """The bounds that hold every trial, which is a source and its export as blocks."""
    plain = [figures(source, source, export, FLOORS[kind]) for source, export in trials]
    lenient = [figures(x, clipped(x, y), y, FLOORS[kind]) for x, y in trials] if may_clip else plain
    rms, largest, slope, gain = np.concatenate(lenient, axis=1)
    least = float(np.clip(rms.max(), 0.01, 0.1))
    low = widened(slope.min(), CODEBOOK_MARGIN if kind in ggml.CODEBOOKS else margin, -least)
    most = [rms.max() * margin, largest.max() * (margin if may_clip or kind == "IQ4_NL" else ROUNDING_MARGIN)]
    most += [widened(slope.max(), margin, least), widened(gain.max(), margin, least)]
    means = []
    for first, second in zip(plain, lenient, strict=True):
        passes = (most >= first.T).all(1) & (low <= first[2])
        means.append(
            [np.where(passes, first[0], second[0]).mean(), first[2].clip(low, most[2]).mean(), first[3].mean()]
        )
    rms, slope, gain = np.max(means, axis=0)
    ratios = [widened(ratio, TENSOR_MARGIN, max(0.001, rms / 8)) for ratio in (slope, gain)]
    return [low, *most, rms * TENSOR_MARGIN, *ratios]


def trial(library: Ggml, kind: str, sample: Sample, is_weighted: bool) -> tuple[Array, Array]:
    """Every other row passes through bf16 first, as when an f32 model is converted and then quantised."""
    rows, bf16 = sample.rows[: CODEBOOK_ROWS if kind in ggml.CODEBOOKS else None], gguf.GGMLQuantizationType.BF16
    converted = rows.copy()
    converted[::2] = gguf.dequantize(gguf.quantize(rows[::2], bf16), bf16)
    export = library.round_trip(kind, converted, sample.importance if is_weighted else None)
    return rows.reshape(-1, ggml.block_length(kind)), export.reshape(-1, ggml.block_length(kind))


def lines(library: Ggml, real: list[Sample]) -> Iterator[str]:
    yield "\t".join(COLUMNS.split())
    for kind in ggml.TYPES:
        samples = [*real, *synthetic(kind)]
        plain = [trial(library, kind, it, False) for it in samples if kind not in ggml.NEEDS_IMPORTANCE]
        weighted = [trial(library, kind, it, True) for it in samples if kind not in ggml.IGNORES_IMPORTANCE]
        # A file need not say that it had an importance matrix, so its first row allows for one where that costs little.
        rows = [("false", kind not in [*ggml.IGNORES_IMPORTANCE, *ggml.LEGACY], MARGIN)]
        rows += [("true", True, FINE_MARGIN)] if kind in FINE_TYPES else []
        for is_stated, may_clip, margin in rows:
            bounds = [FLOORS[kind], *row(kind, plain + weighted if may_clip else plain, may_clip, margin)]
            yield "\t".join([kind, is_stated, str(may_clip).lower(), *(f"{bound:.4g}" for bound in bounds)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="llama.cpp's libggml-base.so")
    library = Ggml(parser.parse_args().library)
    real = [sample for repo in MODELS for sample in ggml.published(repo, ROWS)]
    TABLE.write_text("".join(f"{line}\n" for line in lines(library, real)))


if __name__ == "__main__":
    main()
