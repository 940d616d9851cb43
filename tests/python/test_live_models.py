"""Modules and dicts against the files that the real libraries write of them."""

import argparse
import collections
import gc
import types
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import samemodel
from networks import Net, cloned, named, nudge


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_kind_of_side_compares_with_every_other(file):
    net = Net()
    save_file(net.state_dict(), file)
    sides = [net, net.state_dict(), {name: it.numpy() for name, it in net.state_dict().items()}, file, str(file)]
    save_file(net.state_dict(), copy := file.with_name("copy.safetensors"))
    for source in sides:
        for export in [*sides[:3], copy, str(copy)]:
            report = samemodel.compare(source, export)
            assert (report.verdict, report.counts.identical) == ("identical", 9)
        other = Net()
        nudge(other.head.weight)
        [entry] = [entry for entry in samemodel.compare(source, other).entries if entry.status == "different"]
        assert (entry.export, entry.cause, entry.stats["first_index"]) == ("head.weight", "few-elements", [2, 7])


DTYPES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn "
    "float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu complex64 complex128"
)


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_dtypes(dtype, tmp_path):
    values = torch.tensor([[1, 2, 4], [8, 16, 32]])
    torch.save({"w": values.to(getattr(torch, dtype))}, tmp_path / "w.pt")
    assert samemodel.compare({"w": values.to(getattr(torch, dtype))}, tmp_path / "w.pt").verdict == "identical"
    values[1, 2] = 0
    assert samemodel.compare({"w": values.to(getattr(torch, dtype))}, tmp_path / "w.pt").verdict == "different"


VIEWS = {
    "transposed": lambda it: it.T,
    "sliced": lambda it: it[3::2, 5:-7],
    "expanded": lambda it: it[4:5].expand(9, -1),
    "scalar": lambda it: it[7, 7],
    "channels last": lambda it: it.view(6, 50, 20, 20).contiguous(memory_format=torch.channels_last),
    "conjugate": lambda it: torch.complex(it, it).conj(),
    "negative": lambda it: torch.complex(it, it).conj().imag,
    "mkldnn": lambda it: it.to_mkldnn(),
    "sparse": lambda it: it.relu().to_sparse(),
    "numpy fortran": lambda it: np.asfortranarray(it.numpy()),
    "numpy reversed": lambda it: it.numpy()[::-1, ::-3],
    "numpy big-endian": lambda it: it.numpy().astype(">f4")[2:, 1:],
    "numpy big-endian reversed": lambda it: it.numpy().astype(">f4")[::-1],
    "numpy field": lambda it: np.rec.fromarrays([it.numpy() > 0, it.numpy()])["f1"],
    "numpy bfloat16": lambda it: it.numpy().astype(ml_dtypes.bfloat16),
    "numpy f8": lambda it: it.numpy().astype(ml_dtypes.float8_e4m3fn),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_views(kind, file):
    view = VIEWS[kind](torch.randn(300, 400))
    if isinstance(view, np.ndarray):
        dense = torch.from_numpy(view.astype("f4", order="C")).to(getattr(torch, view.dtype.name))
    else:
        dense = view.to_dense().resolve_conj().resolve_neg().contiguous().clone()
    save_file({"w": dense, "empty": torch.zeros(0, 3)}, file)
    assert samemodel.compare({"w": view, "empty": torch.zeros(0, 3)}, file, require="equivalent")
    dense[(-1,) * dense.ndim] = 96
    assert samemodel.compare({"w": view}, {"w": dense}).entries[0].stats["mismatched"] == 1


def test_a_tie_is_shared_storage_and_not_equal_values():
    weight = torch.randn(5, 4)
    for array in weight, weight.numpy():
        report = samemodel.compare({"a": array, "b": array[:]}, {"a": weight.clone()})
        assert (report.verdict, report.entries[1].via) == ("equivalent", ["tie"])
    for untied in weight.clone(), weight[1:], weight.T:
        assert named(samemodel.compare({"a": weight, "b": untied}, {"a": weight}), "missing") == ["b"]


def test_a_nested_dict_reads_as_its_file(tmp_path):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(4, 6)).sum().backward()
    optimizer.step()
    checkpoint = {
        "model": {f"module.{name}": value for name, value in net.state_dict().items()},
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, tags={"a", "b"}, out=Path("runs/1"), dtype=torch.float16),
        "history": collections.defaultdict(list, loss=[1.5, np.float32(2), None, b"x", 1 << 70], empty=[]),
        "rng": np.random.RandomState(0).get_state(),
        "step": 7,
    }
    torch.save(checkpoint, path := tmp_path / "checkpoint.pt")
    assert samemodel.inspect(checkpoint).contents == samemodel.inspect(path).contents
    assert samemodel.compare(checkpoint, path).verdict == "identical"
    assert named(samemodel.compare(checkpoint | {"step": 8}, path), "different") == ["step"]
    assert samemodel.compare(checkpoint, net).entries == samemodel.compare(path, net).entries
    assert samemodel.compare(checkpoint, net).verdict == "equivalent"


def test_odd_names_and_encodings_read_as_in_a_file(tmp_path):
    def odd(number):
        values = torch.full((2, 2), number)
        return {
            "a.b": torch.ones(2),
            "a": {"b": values},
            "f4": values.to(torch.uint8).view(torch.float4_e2m1fn_x2),
            "quantized": torch.quantize_per_tensor(values, 0.5, 0, torch.qint8),
        }

    torch.save(odd(1.0), path := tmp_path / "odd.pt")
    assert samemodel.inspect(odd(1.0)).contents == samemodel.inspect(path).contents
    assert samemodel.compare(odd(1.0), path).counts.identical == 4
    assert named(samemodel.compare(odd(2.0), path), "different") == ["a.b#2", "f4", "quantized"]


def test_modules_inside_containers_stand_for_their_state(tmp_path):
    net = Net()
    torch.save({"model": net.state_dict(), "more": [net.head.state_dict()]}, tmp_path / "both.pt")
    assert samemodel.compare({"model": net, "more": [net.head]}, tmp_path / "both.pt").verdict == "identical"


def test_a_cached_buffer_is_compared_only_if_the_other_side_has_it():
    net, state = Net(), Net().state_dict()
    net.register_buffer("cache", torch.arange(4.0), persistent=False)
    assert samemodel.compare(net, state).counts.compared == 9
    assert samemodel.compare(state | {"cache": torch.arange(4.0)}, net).counts.identical == 10
    assert named(samemodel.compare(state | {"cache": torch.ones(4)}, net), "different") == ["cache"]


def test_only_wholly_frozen_modules_may_be_missing():
    net = Net()
    head = {name: value for name, value in net.state_dict().items() if name.startswith("head.")}
    assert not samemodel.compare(net, head, allow_missing_frozen=True)
    net.encoder.requires_grad_(False)
    assert not samemodel.compare(net, head)
    for source in net, {"state_dict": net, "epoch": 1}, nn.DataParallel(net):
        report = samemodel.compare(source, head, allow_missing_frozen=True)
        assert (report.passed, report.counts.ignored) == (True, 7)
    stale = head | {"encoder.0.bias": torch.zeros(8)}
    assert named(samemodel.compare(net, stale, allow_missing_frozen=True), "different") == ["encoder.0.bias"]
    net.encoder[0].bias.requires_grad_(True)
    report = samemodel.compare(net, head, allow_missing_frozen=True)
    assert named(report, "missing") == ["encoder.0.bias", "encoder.0.weight"]


def test_a_trainable_weight_that_the_state_dict_filters_out_is_still_owed():
    class Filtering(Net):
        def state_dict(self):
            state = super().state_dict()
            return {name.replace("head.", "fc."): it for name, it in state.items() if name != "head.bias"}

    net = Filtering()
    net.encoder.requires_grad_(False)
    release = cloned(net.state_dict())
    assert samemodel.compare(net, release)
    assert named(samemodel.compare(net, release, allow_missing_frozen=True), "missing") == ["head.bias"]
    assert samemodel.compare(net, release | {"head.bias": net.head.bias}, allow_missing_frozen=True)
    assert named(samemodel.compare(net, release | {"head.bias": net.head.bias + 1}), "different") == ["head.bias"]


def test_dicts_that_pickle_refuses_are_read():
    weight = torch.ones(2)
    for inner in collections.defaultdict(lambda: None, weight=weight), types.MappingProxyType({"weight": weight}):
        assert samemodel.compare({"head": inner}, {"head.weight": weight}).verdict == "identical"


def test_a_module_without_parameters_is_not_frozen():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    assert samemodel.compare(net, {"0": net[0]}, allow_missing_frozen=True).counts.missing == 3


class Elsewhere(torch.Tensor):
    """Claims to be on another device, and notes the size of all that is brought over."""

    @staticmethod
    def __new__(cls, values, transfers):
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="xla")
        self.values_, self.transfers = values, transfers
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        self, *rest = args
        if func is torch.ops.aten._to_copy.default:
            self.transfers.append(self.values_.nbytes)
            return self.values_.clone()
        return cls(func(self.values_, *rest, **(kwargs or {})), self.transfers)


def test_tensors_on_another_device_come_over_in_pieces():
    state, transfers = {name: torch.randn(600, 1000).bfloat16() for name in "ab"}, []
    away = {name: Elsewhere(tensor, transfers) for name, tensor in cloned(state).items()}
    report = samemodel.compare(away | {"tied": away["a"]}, state)
    assert (report.counts.identical, report.entries[2].via) == (2, ["tie"])
    assert sum(transfers) == 2 * state["a"].nbytes
    assert max(transfers) < state["a"].nbytes
    nudge(state["b"])
    assert samemodel.compare(away, state).entries[1].stats["first_index"] == [599, 999]


def test_a_module_on_the_lazy_device():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    assert samemodel.compare(Net().to("lazy"), Net()).verdict == "identical"
    assert samemodel.compare(Net().to("lazy"), Net(seed=1)).verdict == "different"


def test_nothing_is_kept_alive_afterwards():
    array = np.ones(4)
    watcher = weakref.ref(array)
    report = samemodel.compare({"a": array, "b": array[::-1]}, {"a": np.ones(4), "b": np.ones(4)})
    del array
    gc.collect()
    assert report.passed
    assert watcher() is None


def test_check_and_inspect_take_live_models():
    net = Net()
    assert samemodel.check(net).verdict == "sound"
    report = samemodel.inspect(net, stats=True)
    assert report.counts.elements == sum(value.numel() for value in net.state_dict().values())
    assert report.contents[0]["stats"]["max"] == net.encoder[0].weight.max().item()
    net.head.weight.data[0, 0] = torch.nan
    assert samemodel.check(net).verdict == "broken"


def test_receipts_pass_between_a_module_and_its_file(file, tmp_path):
    net, receipt = Net(), tmp_path / "receipt.json"
    net.register_buffer("cache", torch.arange(4.0), persistent=False)
    save_file(net.state_dict(), file)
    assert samemodel.compare(net, file, receipt=receipt)
    assert samemodel.verify(receipt, strict=True)
    assert samemodel.verify(receipt, net, strict=True)
    assert samemodel.verify(receipt, Net(seed=1)).verdict == "different"
    assert samemodel.check(net, receipt=receipt)
    assert samemodel.verify(receipt, file)
    with pytest.raises(samemodel.Error, match="had no files"):
        samemodel.verify(receipt)
