"""`record` and `parity`, against graphs that torch.onnx wrote without samemodel."""

import collections
import dataclasses
import itertools
import types

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import samemodel
from networks import Calling, Net, Pair, named, nudge

X, LEFT, RIGHT = torch.linspace(-1, 1, 12).view(2, 6), torch.ones(2, 4), torch.arange(8.0).view(2, 4)


def exported(module, example, path, **names):
    shapes = [{0: "batch"}] * len(example)
    torch.onnx.export(module.eval(), example, path, dynamic_shapes=shapes, verbose=False, **names)
    return path


@pytest.fixture(scope="module")
def net_onnx(tmp_path_factory):
    return exported(Net(), (X,), tmp_path_factory.mktemp("net") / "net.onnx", input_names=["in"], output_names=["out"])


@pytest.fixture(scope="module")
def pair_onnx(tmp_path_factory):
    return exported(Pair(), (LEFT, RIGHT), tmp_path_factory.mktemp("pair") / "pair.onnx", output_names=["p", "q"])


def test_a_module_agrees_with_its_export_until_it_changes(net_onnx):
    net = Net()
    report = samemodel.parity(net, net_onnx, inputs=[X, (torch.randn(5, 6),), {"x": X.numpy()}])
    assert (report.passed, report.counts.compared) == (True, 3)
    assert f"ONNX Runtime {onnxruntime.__version__}" in str(report)
    nudge(net.head.bias)
    assert named(samemodel.parity(net, net_onnx, inputs=[X]), "different") == ["0.output.out"]
    assert samemodel.parity(net, net_onnx, inputs=[X], atol=1.1, engine="embedded").verdict == "close"


@dataclasses.dataclass
class Fields:
    q: torch.Tensor
    unset: None
    p: torch.Tensor


PACKS = {
    "tuple": tuple,
    "nested": lambda both: [None, (both[0], {"deep": both[1]})],
    "dict by name": lambda both: {"q": both[1], "p": both[0]},
    "dict in order": lambda both: {"first": both[0], "second": both[1]},
    "dict partly by name": lambda both: {"other": both[1], "p": both[0]},
    "named tuple": lambda both: collections.namedtuple("Both", "q p")(both[1], both[0]),
    "dataclass": lambda both: Fields(both[1], None, both[0]),
}


@pytest.mark.parametrize("pack", PACKS.values(), ids=PACKS)
def test_outputs_and_keywords_are_matched(pack, pair_onnx):
    inputs = [(LEFT, RIGHT), {"right": RIGHT, "left": LEFT}]
    assert samemodel.parity(Pair(pack), pair_onnx, inputs).counts.compared == 4
    assert samemodel.parity(Pair(pack), pair_onnx, inputs)
    assert samemodel.parity(Pair(lambda both: pack(both[::-1])), pair_onnx, inputs).counts.different == 4


def test_an_output_on_one_side_fails_unless_ignored(pair_onnx):
    more, fewer = Pair(lambda both: [*both, both[0] + 1]), Pair(lambda both: both[0])
    assert named(samemodel.parity(more, pair_onnx, [(LEFT, RIGHT)]), "missing") == ["0.output.output_2"]
    assert named(samemodel.parity(fewer, pair_onnx, [(LEFT, RIGHT)]), "extra") == ["0.output.q"]
    assert samemodel.parity(fewer, pair_onnx, [(LEFT, RIGHT)], ignore="q")


def test_a_tuple_is_matched_in_order_to_names_that_count_from_one(tmp_path):
    graph = exported(Pair(), (LEFT, RIGHT), tmp_path / "pair.onnx", output_names=["output_1", "output_2"])
    assert samemodel.parity(Pair(), graph, [(LEFT, RIGHT)])
    assert samemodel.parity(Pair(lambda both: both[::-1]), graph, [(LEFT, RIGHT)]).counts.different == 2


def test_a_tensor_inside_any_object_is_an_output(net_onnx):
    class Slotted:
        __slots__ = ("itself", "loc")

        def __init__(self, loc):
            self.itself, self.loc = self, loc

    for holder in Slotted, lambda it: types.SimpleNamespace(loc=it, note="text", library=torch):
        net = Calling(lambda output, holder=holder: (output, holder(output)))
        assert named(samemodel.parity(net, net_onnx, [X]), "missing") == ["0.output.output_1.loc"]


@pytest.mark.parametrize("name", ["cases.safetensors", "cases.pt", "cases.npz"])
def test_a_recording_serves_as_the_reference(name, net_onnx, tmp_path):
    samemodel.record(Net(), [X, X[:1]], tmp_path / name, input_names=["in"], output_names=["out"])
    assert samemodel.parity(tmp_path / name, net_onnx, strict=True).counts.compared == 2
    samemodel.record(Net(seed=1), [X], tmp_path / name, input_names=["in"], output_names=["out"])
    assert samemodel.parity(tmp_path / name, net_onnx).verdict == "different"
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_recording_holds_the_inputs_as_given_and_the_outputs_of_eval_mode(tmp_path):
    net, given = Net(), X.clone()
    net.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    samemodel.record(net, [given], tmp_path / "cases.safetensors")
    expected = {"0.input.x": X, "0.output.output": Net().eval()(2 * X)}
    torch.testing.assert_close(load_file(tmp_path / "cases.safetensors"), expected, rtol=0, atol=0)
    assert torch.equal(given, X)


def test_two_graphs_run_on_given_inputs(net_onnx):
    assert samemodel.parity(net_onnx, net_onnx, {"in": X}).counts.identical == 1


@pytest.fixture(params=["record", "parity"])
def run(request, net_onnx, tmp_path):
    if request.param == "record":
        return lambda module, inputs: samemodel.record(module, inputs, tmp_path / "cases.safetensors")
    return lambda module, inputs: samemodel.parity(module, net_onnx, inputs)


def test_each_mode_is_restored_even_after_an_exception(run):
    seen = []
    net = Calling(lambda output: seen.append((net.training, torch.is_grad_enabled())) or output)
    net.encoder.eval()
    net.encoder[3].train()
    modes = [part.training for part in net.modules()]
    run(net, [X])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        run(net, [X.T])
    assert set(seen) == {(False, False)}
    assert [part.training for part in net.modules()] == modes


@pytest.mark.parametrize("fault", [functional.dropout, lambda it, runs=itertools.count(): it + 1e-6 * next(runs)])  # noqa: B008
def test_a_reference_that_differs_from_itself_is_refused(run, fault, tmp_path):
    with pytest.raises(samemodel.Error, match="differs from itself"):
        run(Calling(fault), [torch.randn(50, 6)])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "inputs", "error", "words"),
    [
        (Net(), [], ValueError, "inputs is empty"),
        (Net(), ["text"], TypeError, "must be a tensor, a tuple"),
        (Net(), [{"y": X}], TypeError, "does not fit Net.forward"),
        (Net(), [X.to("meta")], ValueError, "meta device"),
        (Net().to("meta"), [X], ValueError, "encoder.0.weight is on the meta device"),
        (Calling(str), [X], TypeError, "must return tensors"),
        (len, [X], TypeError, "nn.Module"),
    ],
)
def test_bad_input(run, module, inputs, error, words):
    with pytest.raises(error, match=words):
        run(module, inputs)


def test_a_file_that_is_no_graph_is_an_error(tmp_path):
    torch.save(Net().state_dict(), tmp_path / "net.pt")
    with pytest.raises(samemodel.Error, match="is not an ONNX model"):
        samemodel.parity(Net(), tmp_path / "net.pt", [X])


@pytest.mark.parametrize("name", ["last.pt", "last.safetensors"])
def test_only_an_earlier_recording_is_replaced(name, tmp_path):
    for _ in range(2):
        samemodel.record(Net(), [X], tmp_path / name)
    torch.save(Net().state_dict(), tmp_path / name)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(FileExistsError, match="not a recording"):
        samemodel.record(Net(), [X], tmp_path / name)
    assert (tmp_path / name).read_bytes() == before
