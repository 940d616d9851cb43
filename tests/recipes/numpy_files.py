"""NumPy's arrays and scalars, pickled and in its own formats."""

import zipfile
from pathlib import Path

import numpy as np
import torch

from kit import (
    case,
    differs,
    identical,
    nudged,
    rezip,
    save_pair,
    save_st,
    step,
    tensors,
)


def arrays_of_every_layout():
    cube = torch.randn(2, 3, 4).numpy()
    dtypes = ("?", "u1", "i1", ">i2", "u2", "i4", "u4", ">i8", "u8", "f2", ">f4", "f8", "c8", ">c8")
    layouts = {
        "fortran": np.asfortranarray(cube),
        "permuted": cube.transpose(1, 0, 2),
        "stepped": cube[:, ::2],
        "empty": cube[:0],
        "no-axes": np.array(2.5),
    }
    return layouts | {dtype: np.abs(cube[0] * 20).astype(dtype) for dtype in dtypes}


def as_tensors(arrays):
    return {name: torch.from_numpy(array.astype(array.dtype.newbyteorder("<"))) for name, array in arrays.items()}


@case
def numpy_weights():
    """NumPy arrays inside a checkpoint, one in Fortran order."""
    state = {"w": torch.randn(3, 4), "f": torch.randn(3, 4), "i": torch.arange(5)}
    save_pair({"w": state["w"].numpy(), "f": np.asfortranarray(state["f"].numpy()), "i": state["i"].numpy()}, state)
    yield identical(3)


@case
def pickled_arrays():
    """Every dtype and layout, at the protocols that write an array in different ways, and with NumPy 1's names."""
    arrays = arrays_of_every_layout()
    save_st(as_tensors(arrays))
    for protocol in (2, 4, 5):
        torch.save(arrays, f"p{protocol}.pt", pickle_protocol=protocol)
        yield identical(len(arrays), f"compare p{protocol}.pt b.safetensors")
    torch.save(arrays, "numpy1.pt")
    rezip("numpy1.pt", lambda name, data: data.replace(b"numpy._core.", b"numpy.core."))
    yield identical(len(arrays), "compare numpy1.pt b.safetensors")


@case
def pickled_scalars():
    """Scalars beside the weights are compared by value."""
    state = tensors()
    for name, change in {"a": 0, "same": 0, "changed": 1}.items():
        scalars = {"step": np.int64(2**60 + change), "loss": np.float32(0.5 + change), "done": np.bool_(change)}
        torch.save({"model": state} | scalars, f"{name}.pt")
    yield step("compare a.pt same.pt", 0, "identical")
    yield step("compare a.pt changed.pt", 1, "different", entries=dict.fromkeys(scalars, differs()))


@case
def object_and_text_arrays():
    """Arrays of objects and of text do not hide a change, nor stand in the way of the weights beside them."""
    state = tensors()
    save_st(state)
    for name, item, label in (("a", 1, "cat"), ("object", 2, "cat"), ("text", 1, "cow")):
        history = np.array([{"epoch": item}, None], dtype=object)
        torch.save({"state_dict": state, "history": history, "labels": np.array([label, "dog"])}, f"{name}.pt")
    yield identical(3)
    yield step("compare a.pt object.pt --ignore labels*", [1, 2], ["different", "error"], says=["history"])
    yield step("compare a.pt text.pt --ignore history*", [1, 2], ["different", "error"], says=["labels"])


@case
def numpy_archives():
    """Plain and compressed .npz, with a Fortran-order and a big-endian array."""
    state = {"w": torch.randn(3, 4), "f": torch.randn(3, 4), "b": torch.randn(5)}
    arrays = {
        "w": state["w"].numpy(),
        "f": np.asfortranarray(state["f"].numpy()),
        "b": state["b"].numpy().astype(">f4"),
    }
    save_st(state)
    np.savez("plain.npz", **arrays)
    np.savez_compressed("packed.npz", **arrays)
    assert zipfile.ZipFile("packed.npz").infolist()[0].compress_type == zipfile.ZIP_DEFLATED
    for name in ("plain.npz", "packed.npz"):
        yield step(f"compare {name} b.safetensors", 0, "identical", counts={"compared": 3})


@case
def npz_of_every_layout():
    """Every dtype and layout in an .npz."""
    arrays = arrays_of_every_layout()
    save_st(as_tensors(arrays))
    np.savez_compressed("a.npz", **arrays)
    yield identical(len(arrays), "compare a.npz b.safetensors")


@case
def npy():
    """A lone array pairs with another, whatever the files' names, their order and their header's version."""
    values = torch.randn(3, 4)
    np.save("a.npy", values.numpy())
    np.save("fortran.npy", np.asfortranarray(values.numpy()).astype(">f4"))
    np.save("changed.npy", nudged(values, 6).numpy())
    with Path("version3.npy").open("wb") as file:
        np.lib.format.write_array(file, values.numpy(), version=(3, 0))
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-4])
    yield identical(1, "compare a.npy fortran.npy")
    yield identical(1, "compare a.npy version3.npy")
    yield step("compare a.npy changed.npy", 1, "different", counts={"different": 1})
    yield step("compare a.npy cut.npy", 1, "broken", says=["cut.npy"])
