"""Sparse and quantised PyTorch tensors."""

import torch

from kit import (
    PAIR,
    PASSES,
    case,
    copy_of,
    differs,
    nudged,
    save_pair,
    save_st,
    step,
)


def against_dense(encoded, dense):
    """Each tensor passes against PyTorch's decoding of it, and fails when one value of that is changed."""
    save_pair(encoded, dense)
    save_st({name: nudged(value, -2) for name, value in dense.items()}, "changed.safetensors")
    yield step(f"compare a.pt {copy_of('a.pt')}", 0, PASSES, counts={"compared": len(dense)})
    yield step(PAIR, 0, PASSES, counts={"compared": len(dense)})
    yield step("compare a.pt changed.safetensors", 1, "different", entries=dict.fromkeys(dense, differs(mismatched=1)))


def mostly_zero(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.3) + 0


@case
def sparse_tensor():
    """A tensor that is not decoded is named and never passes; decoded, a change in it is found."""
    dense = torch.eye(4)
    torch.save({"w": torch.ones(3), "graph": dense.to_sparse()}, "a.pt")
    torch.save({"w": torch.ones(3), "graph": (dense * 2).to_sparse()}, "b.pt")
    yield step("compare a.pt b.pt", [1, 2], entries={"graph": {"status": ["different", "unread"]}})


@case
def sparse_coo():
    """Coordinates in any order, repeated coordinates that add up, dense rows, and no values at all."""
    state = {
        "plain": mostly_zero(4, 6).to_sparse(),
        "cube": mostly_zero(2, 3, 4).to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[2, 0, 2], [1, 3, 1]], [1.0, 2.0, 4.0], (3, 4)),
        "dense-rows": torch.sparse_coo_tensor([[3, 1]], torch.randn(2, 5), (4, 5)),
        "empty": torch.zeros(3, 3).to_sparse(),
    }
    yield from against_dense(state, {name: value.to_dense() for name, value in state.items()})


@case
def sparse_compressed():
    """Compressed rows and columns."""
    state = {"csr": mostly_zero(4, 6).to_sparse_csr(), "csc": mostly_zero(4, 6).to_sparse_csc()}
    yield from against_dense(state, {name: value.to_dense() for name, value in state.items()})


@case
def sparse_blocks():
    """Compressed rows and columns of blocks."""
    state = {"bsr": mostly_zero(4, 6).to_sparse_bsr((2, 3)), "bsc": mostly_zero(4, 6).to_sparse_bsc((2, 3))}
    yield from against_dense(state, {name: value.to_dense() for name, value in state.items()})


@case
def sparse_coordinates_count():
    """The same values in other places differ, and a coordinate outside the shape never passes."""
    for name, column in {"a": 1, "moved": 2, "outside": 2**40}.items():
        sparse = torch.sparse_coo_tensor([[0, 1], [0, column]], [1.0, 2.0], (3, 3), check_invariants=False)
        torch.save({"graph": sparse}, f"{name}.pt")
    yield step("compare a.pt moved.pt", 1, "different", entries={"graph": differs()})
    yield step("compare a.pt outside.pt", [1, 2], says=["graph"])


@case
def quantised_per_tensor():
    """One scale and zero point, for each integer width."""
    dtypes = {"qint8": torch.qint8, "quint8": torch.quint8, "qint32": torch.qint32}
    state = {name: torch.quantize_per_tensor(torch.randn(3, 4), 0.03, 5, dtype) for name, dtype in dtypes.items()}
    yield from against_dense(state, {name: value.dequantize() for name, value in state.items()})


@case
def quantised_per_channel():
    """A scale and zero point for each row, or for each column."""

    def quantised(axis):
        values = torch.randn(3, 4, 2)
        channels = values.shape[axis]
        scales = 0.02 + torch.rand(channels).double() / 50
        return torch.quantize_per_channel(values, scales, torch.arange(channels), axis, torch.qint8)

    state = {"rows": quantised(0), "columns": quantised(1)}
    yield from against_dense(state, {name: value.dequantize() for name, value in state.items()})


@case
def quantisation_parameters_count():
    """The same integers under another scale or zero point are other numbers."""
    integers = torch.randint(-100, 100, (3, 4), dtype=torch.int8)
    for name, (scale, zero) in {"a": (0.5, 0), "scale": (0.25, 0), "zero": (0.5, 1)}.items():
        torch.save({"w": torch._make_per_tensor_quantized_tensor(integers, scale, zero)}, f"{name}.pt")
    for name in ("scale", "zero"):
        yield step(f"compare a.pt {name}.pt", 1, "different", entries={"w": differs()})
