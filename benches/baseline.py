"""The scripts that people write today: baseline.py usual|tuned SOURCE.pt EXPORT.safetensors.

Exits 1 when a tensor differs.
"""

import sys

import torch
from safetensors import safe_open
from safetensors.torch import load_file


def usual(source_path: str, export_path: str) -> int:
    """Load both files whole and `assert_close` each tensor."""
    source, export = torch.load(source_path, map_location="cpu"), load_file(export_path)
    assert source.keys() == export.keys()
    differing = 0
    for name, value in export.items():
        try:
            torch.testing.assert_close(source[name].to(value.dtype), value, rtol=1e-5, atol=1e-5)
        except AssertionError:
            differing += 1
    return differing


def tuned(source_path: str, export_path: str) -> int:
    """Map both files, `torch.equal` each tensor, and work out error figures only where they differ."""
    source, errors = torch.load(source_path, map_location="cpu", mmap=True), []
    with safe_open(export_path, "pt") as export:
        assert source.keys() == set(export.keys())
        for name in source:
            value = export.get_tensor(name)
            expected = source[name].to(value.dtype)
            if not torch.equal(expected, value):
                gap = (expected - value).abs()
                errors.append((gap.max().item(), gap.mean().item()))
    return len(errors)


if __name__ == "__main__":
    count = {"usual": usual, "tuned": tuned}[sys.argv[1]](*sys.argv[2:])
    print(f"{count} tensors differ")
    sys.exit(count > 0)
