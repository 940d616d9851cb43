"""llama.cpp's own quantisers, and rows of weights to try them on."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Array = Any

# The shortest row that every type can hold.
ROW_UNIT = 256
NEEDS_IMPORTANCE = ["IQ2_XXS", "IQ2_XS", "IQ1_S", "IQ1_M"]
IGNORES_IMPORTANCE = ["Q8_0", "TQ1_0", "TQ2_0", "Q1_0", "MXFP4", "NVFP4"]
LEGACY = ["Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL"]
K_TYPES = ["Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q3_K", "Q2_K"]
CODEBOOKS = ["IQ3_S", "IQ3_XXS", "IQ2_S", *NEEDS_IMPORTANCE]
TYPES = [*IGNORES_IMPORTANCE, *LEGACY, *K_TYPES, *CODEBOOKS]


@dataclass
class Sample:
    rows: Array
    importance: Array
    """The mean square of each column's input, which is what llama-imatrix records."""


def block_length(kind: str) -> int:
    return int(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0])


def address(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


class Ggml:
    def __init__(self, library: Path) -> None:
        self.library = ctypes.CDLL(str(library))

    def quantize(self, kind: str, rows: Array, importance: Array = None) -> Array:
        """The stored bytes of each row, from the function that llama-quantize calls."""
        code = gguf.GGMLQuantizationType[kind]
        rows = np.ascontiguousarray(rows, np.float32)
        packed = np.zeros(gguf.quant_shape_to_byte_shape(rows.shape, code), np.uint8)
        sizes = map(ctypes.c_int64, (0, *rows.shape))
        self.library.ggml_quantize_chunk(int(code), address(rows), address(packed), *sizes, address(importance))
        return packed

    def round_trip(self, kind: str, rows: Array, importance: Array = None) -> Array:
        packed, values = self.quantize(kind, rows, importance), np.zeros(rows.shape, np.float32)
        decode = self.library[f"dequantize_row_{kind.lower().replace('_k', '_K')}"]
        decode(address(packed), address(values), ctypes.c_int64(values.size))
        return values


def published(repo: str, most_rows: int) -> Iterator[Sample]:
    """Rows of each linear layer: the three with the largest outliers, then others at random."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(repo, dtype=torch.float32)
    samples = []

    def record(layer: Any, inputs: Any, _: Any) -> None:
        weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
        width = weight.shape[1] // ROW_UNIT * ROW_UNIT
        weight, importance = weight[:, :width], inputs[0].flatten(end_dim=-2).square().mean(0)[:width]
        spiky = (weight.abs().amax(1) / weight.norm(dim=1)).argsort(descending=True)[:3]
        rows = weight[torch.cat([spiky, torch.randperm(len(weight))])[:most_rows]]
        samples.append(Sample(rows.contiguous().numpy(), importance.numpy()))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.pytorch_utils.Conv1D):
            layer.register_forward_hook(record)
    text = (Path(__file__).resolve().parents[1] / "LICENSE-APACHE").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(repo)(
        text, return_tensors="pt", truncation=True, max_length=256
    )
    torch.manual_seed(0)
    with torch.no_grad():
        (model.get_encoder() if model.config.is_encoder_decoder else model)(**tokens)
    yield from samples


def write_gguf(path: str | Path, tensors: dict[str, tuple[str, Array]], is_weighted: bool = False) -> None:
    """From each tensor's type and stored rows. The file is of no architecture, so its tensors pair by name."""
    writer = gguf.GGUFWriter(path, "none")
    if is_weighted:
        writer.add_string("quantize.imatrix.file", "imatrix.gguf")
    for name, (kind, stored) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
