"""The containers that torch.save writes, and the views that they hold."""

import pickle
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from kit import (
    Net,
    case,
    differs,
    identical,
    nudged,
    rezip,
    save_deflated,
    save_pair,
    save_st,
    step,
    tensors,
    weights,
    without,
)


@case
def plain():
    """The ordinary case, in both directions."""
    state = Net().state_dict()
    save_pair(state, state)
    yield identical(11)
    yield identical(11, "compare b.safetensors a.pt")


@case
def legacy_format():
    """The pre-1.6 format, with one storage only partly viewed."""
    state = weights() | {"window": torch.randn(40)[7:19]}
    torch.save(state, "a.pt", _use_new_zipfile_serialization=False)
    save_st(state)
    yield identical(12)


@case
def pickle_protocols():
    """Protocols 1 to 5."""
    state = Net().state_dict()
    save_st(state)
    for protocol in range(1, 6):
        torch.save(state, f"p{protocol}.pt", pickle_protocol=protocol)
        yield identical(11, f"compare p{protocol}.pt b.safetensors")


@case
def legacy_protocols():
    """The legacy format at protocols 1 to 5, with storages of several widths, one of them shared."""
    fused = torch.randn(4, 3)
    state = {"q": fused[:2], "k": fused[2:].t(), "half": torch.randn(5).half(), "ids": torch.arange(3)}
    save_st(state)
    save_st(state | {"ids": nudged(state["ids"], 2)}, "changed.safetensors")
    for protocol in range(1, 6):
        torch.save(state, f"p{protocol}.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
        yield identical(4, f"compare p{protocol}.pt b.safetensors")
    yield step("compare p2.pt changed.safetensors", 1, "different", entries={"ids": differs(first_index=[2])})


@case
def plain_pickle():
    """pickle.dump in place of torch.save embeds a legacy file for each storage."""
    state = {"w": torch.randn(3, 4).t(), "ids": torch.arange(5)}
    save_st(state)
    save_st(state | {"w": nudged(state["w"], 4)}, "changed.safetensors")
    for protocol in (2, 4, 5):
        Path(f"p{protocol}.pkl").write_bytes(pickle.dumps(state, protocol))
        yield identical(2, f"compare p{protocol}.pkl b.safetensors")
    yield step("compare p4.pkl changed.safetensors", 1, "different", entries={"w": differs(first_index=[1, 1])})


@case
def zip_variants():
    """Checksums switched off; re-zipped with deflate; written on a big-endian machine."""
    state = without(weights(), "norm.num_batches_tracked")
    save_st(state)
    torch.serialization.set_crc32_options(False)
    torch.save(state, "nocrc.pt")
    torch.serialization.set_crc32_options(True)
    torch.save(state, "deflated.pt")
    rezip("deflated.pt", compression=zipfile.ZIP_DEFLATED)
    torch.save(state, "big.pt")
    rezip(
        "big.pt",
        lambda name, data: (
            b"big"
            if name.endswith("byteorder")
            else np.frombuffer(data, "<u4").byteswap().tobytes()
            if "/data/" in name
            else data
        ),
    )
    for name in ("nocrc.pt", "deflated.pt", "big.pt"):
        assert all(torch.equal(value, state[key]) for key, value in torch.load(name).items())
        yield identical(10, f"compare {name} b.safetensors")


@case
def zip64():
    """Sizes and offsets stand in zip64 extra fields, as they do past 4 GiB."""
    state = tensors()
    save_pair(state, state)
    with mock.patch("zipfile.ZIP64_LIMIT", 0):
        rezip("a.pt")
    assert all(info.extra.startswith(b"\x01\x00") for info in zipfile.ZipFile("a.pt").infolist())
    torch.testing.assert_close(torch.load("a.pt"), state, rtol=0, atol=0)
    yield identical(3)
    yield step("check a.pt", 0, "sound")


@case
def big_endian():
    """Each width is swapped on its own, and each half of a complex number."""
    dtypes = ("uint8", "int16", "bfloat16", "float16", "int32", "float32", "int64", "float64", "complex64")
    state = {name: (torch.rand(3, 4) * 100).to(getattr(torch, name)).t() for name in dtypes}
    state["complex64"] = torch.randn(3, 4, dtype=torch.complex64)
    save_pair(state, state)
    widths = [value.real.element_size() for value in state.values()]

    def swap(name, data):
        if "/data/" in name:
            return np.frombuffer(data, f"u{widths[int(Path(name).name)]}").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    rezip("a.pt", swap)
    torch.testing.assert_close(torch.load("a.pt"), state, rtol=0, atol=0)
    yield identical(len(dtypes))


@case
def parameters_and_attributes():
    """Parameters, and tensors that carry Python attributes."""
    state = weights()
    state["out.weight"] = torch.nn.Parameter(state["out.weight"])
    state["out.bias"] = torch.nn.Parameter(state["out.bias"])
    state["out.bias"].no_decay = True
    state["embed.weight"].origin = "pretrained"
    save_pair(state, state)
    yield identical(11)


@case
def strides_and_offsets():
    """Views: transposed, channels-last, expanded, stepped, and slices of one storage."""
    fused = torch.randn(12, 5)
    state = {
        "t": torch.randn(6, 7).t(),
        "square": torch.randn(5, 5).t(),
        "wide": torch.randn(1, 4).expand(3, 4),
        "conv": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "stepped": torch.randn(9, 9)[1::2, 2::3],
        "q": fused[:4],
        "k": fused[4:8],
        "v": fused[8:],
    }
    save_pair(state, state)
    yield identical(8)


@case
def change_in_a_view():
    """A change is located by the view's own indices; storage that no view shows does not count."""
    storage = torch.randn(5, 6, 7)
    unseen, seen = storage.clone(), storage.clone()
    unseen[0] += 1
    seen[3, 4, 5] += 1
    for name, values in {"a": storage, "unseen": unseen, "seen": seen}.items():
        torch.save({"w": values[1:, ::2].permute(2, 0, 1)}, f"{name}.pt")
    yield identical(1, "compare a.pt unseen.pt")
    yield step("compare a.pt seen.pt", 1, "different", entries={"w": differs(mismatched=1, first_index=[5, 2, 2])})


@case
def same_storage_other_strides():
    """Two files with the same storage bytes, which they view differently."""
    storage = torch.randn(5, 4)
    torch.save({"turned": storage[:4], "moved": storage[:2]}, "a.pt")
    torch.save({"turned": storage[:4].t(), "moved": storage[1:3]}, "b.pt")
    yield step("compare a.pt b.pt", 1, "different", counts={"different": 2})


@case
def odd_shapes():
    """Empty tensors, overlapping windows and many axes of length one."""
    state = {
        "empty": torch.empty(0),
        "no-rows": torch.empty(0, 5),
        "windows": torch.randn(9).unfold(0, 4, 2),
        "diagonal": torch.randn(4, 4).diagonal(1),
        "tall": torch.randn(1, 2, 1, 1, 3, 1, 1, 2).transpose(1, 7),
        "element": torch.randn(4)[2],
    }
    save_pair(state, state)
    save_st(state | {"no-rows": torch.empty(0, 6), "element": state["element"].view(1)}, "reshaped.safetensors")
    yield identical(6)
    yield step("compare a.pt reshaped.safetensors", 1, "different", counts={"different": 2})


@case
def long_tensors():
    """Tensors of many chunks, in deflated records: a change at either end is found, in a view too."""
    values = (torch.arange(601 * 499) % 251).float().view(601, 499)
    changed = nudged(nudged(values, -1), 499 * 300 + 7)
    save_deflated({"w": values, "t": values.t()}, "a.pt")
    save_deflated({"w": values.half(), "t": values.t().contiguous()}, "same.pt")
    save_deflated({"w": changed, "t": changed.t().contiguous()}, "changed.pt")
    yield step("compare a.pt same.pt", 0, "equivalent", counts={"identical": 1, "equivalent": 1})
    entries = {"w": differs(mismatched=2, first_index=[300, 7]), "t": differs(mismatched=2, first_index=[7, 300])}
    yield step("compare a.pt changed.pt", 1, "different", entries=entries)


@case
def lazy_conjugate_and_negation():
    """The conj and neg bits change a tensor's values without changing its storage."""
    state = {
        "conj": torch.randn(4, dtype=torch.complex64).conj(),
        "neg": torch.randn(4, dtype=torch.complex64).conj().imag,
    }
    save_pair(state, state)
    yield identical(2)


@case
def names_and_extensions():
    """Formats are told by content; tensor names are any text."""
    state = {"编码器.权重": torch.randn(3), "a b/c:0": torch.randn(2), 'q"\\': torch.randn(2)}
    torch.save(state, "Model.PTH.tar")
    save_st(state, "weights.bin")
    yield identical(3, "compare Model.PTH.tar weights.bin")


@case
def bare_tensor_and_list():
    """A file need not hold a dict."""
    first, second = torch.randn(3), torch.randn(3)
    for name, value in {"a": second, "same": second.clone(), "changed": nudged(second)}.items():
        torch.save(value, f"{name}.pt")
        torch.save([first, value], f"{name}-list.pt")
    for count, kind in enumerate(("", "-list"), 1):
        yield identical(count, f"compare a{kind}.pt same{kind}.pt")
        yield step(f"compare a{kind}.pt changed{kind}.pt", 1, "different", counts={"different": 1})
