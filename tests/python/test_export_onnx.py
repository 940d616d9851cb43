"""`export_onnx`. Its files are judged by onnx and ONNX Runtime themselves."""

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import samemodel
from networks import Calling, Net, Pair, named, nudge
from samemodel import _export, _outputs

X = torch.linspace(-1, 1, 6).view(1, 6)
EARLIER = onnx.ModelProto(metadata_props=[dict(zip(("key", "value"), _outputs.MARK, strict=True))]).SerializeToString()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.onnx").write_bytes(EARLIER)
    return tmp_path / "out/model.onnx"


def assert_computes(path, module):
    onnx.checker.check_model(path)
    session, batch = onnxruntime.InferenceSession(path), torch.randn(7, 6)
    [output] = session.run(None, {session.get_inputs()[0].name: batch.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), module.eval()(batch))


def refusal(module, path, error=samemodel.Error, match=None, **options):
    with pytest.raises(error, match=match) as caught:
        samemodel.export_onnx(module, X, path, **options)
    assert [(it.name, it.read_bytes()) for it in path.parent.iterdir()] == [("model.onnx", EARLIER)]
    return caught.value


def test_a_checkpoint_is_loaded_exported_and_proved(path, tmp_path):
    trained = Net(seed=1).bfloat16()
    state = {"module." + name.replace("head.", "fc_"): value for name, value in trained.state_dict().items()}
    torch.save({"model": state, "epoch": 3}, tmp_path / "last.pt")
    net = Net()
    report = samemodel.export_onnx(net, X, path, tmp_path / "last.pt", {"fc_*": "head.*"}, 20, ["in"], ["out"])
    assert net.training
    assert_computes(path, trained.float())
    assert list(path.parent.iterdir()) == [path]
    assert onnx.load(path).opset_import[0].version == 20
    exports = {entry.export for entry in report.entries}
    assert {"head.weight", "example.output.out", *(f"batch={size}.output.out" for size in (1, 2, 5))} <= exports
    assert (report.passed, str(path) in str(report), ".samemodel-" in report.to_json()) == (True, True, False)


def test_keywords_and_dict_outputs_give_their_names_at_a_fixed_batch(path):
    example = {"right": torch.randn(3, 4), "scale": 2, "left": torch.randn(3, 4)}
    samemodel.export_onnx(Pair(lambda both: dict(zip("pq", both, strict=True))), example, path, dynamic_batch=False)
    session = onnxruntime.InferenceSession(path)
    found = [(it.name, it.shape) for it in session.get_inputs() + session.get_outputs()]
    assert found == [("left", [3, 4]), ("right", [3, 4]), ("p", [3, 3]), ("q", [3, 3])]


def test_nested_and_repeated_arguments_of_a_module_without_weights(path):
    class Mix(nn.Module):
        def forward(self, batch, *rest):
            return batch["x"] - 2 * batch["more"][0] + rest[0]

    assert samemodel.export_onnx(Mix(), ({"x": X, "more": [X]}, X), path, inputs=[({"x": X, "more": [-X]}, X)])
    assert [it.shape for it in onnxruntime.InferenceSession(path).get_inputs()] == [["batch", 6]] * 3


@pytest.mark.parametrize(
    ("change", "status", "name"),
    [
        (lambda state: state.pop("head.bias"), "extra", "head.bias"),
        (lambda state: state.update({"aux.weight": torch.ones(2)}), "missing", "aux.weight"),
        (lambda state: state.update({"head.bias": torch.ones(1)}), "different", "head.bias"),
    ],
)
def test_weights_that_do_not_fit_leave_the_module_alone(change, status, name, path, tmp_path):
    change(state := Net(seed=1).state_dict())
    save_file(state, tmp_path / "weights.safetensors")
    error = refusal(net := Net(), path, match="do not fit Net", weights=tmp_path / "weights.safetensors")
    assert named(error.report, status) == [name]
    torch.testing.assert_close(net.state_dict(), Net().state_dict(), rtol=0, atol=0)


def test_loading_may_not_lose_anything(path):
    refusal(Net(), path, match="do not fit", weights={name: it / 3 for name, it in Net().double().state_dict().items()})
    tied = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    untied = {name: value.clone() for name, value in tied.state_dict().items()}
    tied[1].weight = tied[0].weight
    refusal(tied, path, match="do not fit", weights=untied)


class Deriving(nn.Linear):
    """Works with a product of its weights, which `eval` or a hook on loading computes."""

    def __init__(self, moment):
        super().__init__(6, 3)
        self.moment, self.gain = moment, 1.0
        self.register_load_state_dict_post_hook(lambda module, _: module.derive("load"))

    def derive(self, moment):
        if moment == self.moment:
            self.gain, self.moment = self.bias.sum().item(), None

    def train(self, mode=True):
        if not mode:
            self.derive("eval")
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.gain


@pytest.mark.parametrize("moment", ["eval", "load"])
def test_what_a_module_derives_from_its_weights_comes_from_the_loaded_ones(moment, path):
    weights, expected = nn.Linear(6, 3).state_dict(), Deriving(moment)
    expected.load_state_dict(weights)
    samemodel.export_onnx(Deriving(moment), X, path, weights)
    assert_computes(path, expected)


def test_one_of_two_copies_of_the_weights_must_be_chosen(path):
    checkpoint = {"ema": Net(seed=1).state_dict(), "model": Net(seed=2).state_dict()}
    refusal(Net(), path, match="source_key", weights=checkpoint)
    with torch.inference_mode():
        net = Net()
    samemodel.export_onnx(net, X, path, checkpoint, source_key="model")
    assert_computes(path, Net(seed=2))


@pytest.mark.parametrize(
    ("result", "given", "names"),
    [
        (lambda it: {"x": it, "linear": it + 1, "head.bias": -it}, None, ["x_out", "linear", "head.bias"]),
        (lambda it: {"a": it, "b": -it}, ["b", "c"], ["b", "c"]),
        (
            lambda it: (torch.distributions.Normal(it, it.exp(), validate_args=False), it.shape[0]),
            None,
            ["output_0.loc", "output_0.scale"],
        ),
    ],
)
def test_each_output_is_exported_under_a_name_of_its_own(result, given, names, path):
    assert samemodel.export_onnx(Calling(result), X, path, output_names=given)
    assert [it.name for it in onnxruntime.InferenceSession(path).get_outputs()] == names


def test_a_graph_that_computes_something_else_is_refused_within_the_tolerance(path):
    net = Calling(lambda output: output + 1e-3 if torch.compiler.is_exporting() else output)
    assert refusal(net, path).report.counts.different == 4
    assert samemodel.export_onnx(net, X, path, atol=2e-3).verdict == "close"


def test_a_fault_at_another_batch_size_is_found(path):
    net = Calling(lambda output: output.flip(0) if torch.compiler.is_exporting() else output)
    assert named(refusal(net, path).report, "different") == ["batch=2.output.output", "batch=5.output.output"]


def test_a_branch_that_only_a_larger_batch_takes_is_found(path):
    net = Calling(lambda output: output * 2 if output.shape[0] > 8 else output)
    assert named(refusal(net, path).report, "different") == ["batch=9.output.output"]


def test_a_weight_that_changed_too_little_for_parity_is_found(path, monkeypatch):
    write, other = _export._write, Net().eval()
    other.head.weight.data[0, 0] += 1e-6
    monkeypatch.setattr(_export, "_write", lambda _, *rest, **settings: write(other, *rest, **settings))
    assert named(refusal(Net(), path).report, "different") == ["head.weight"]


def test_an_unsound_graph_is_refused(path):
    net = Net()
    net.head.weight.data[0, 0] = torch.nan
    assert refusal(net, path).report.verdict == "broken"


def test_a_weight_that_the_optimiser_folds_is_exported_as_it_is(path):
    net = Net()
    nn.utils.parametrizations.weight_norm(net.head)
    nudge(net.head.parametrizations.weight.original0)
    samemodel.export_onnx(net, X, path)
    assert_computes(path, net)


def test_a_large_model_gets_a_side_file_and_a_failed_move_restores_the_old_one(path, monkeypatch):
    monkeypatch.setattr(_export, "SINGLE_FILE_BYTES", 1000)
    net = nn.Linear(6, 500)
    samemodel.export_onnx(net, X, path)
    assert sorted(it.name for it in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    replace = type(path).replace

    def refuse_the_graph(file, target):
        if target == path:
            raise PermissionError(target)
        return replace(file, target)

    monkeypatch.setattr(type(path), "replace", refuse_the_graph)
    with pytest.raises(PermissionError):
        samemodel.export_onnx(nn.Linear(6, 500), X, path)
    assert_computes(path, net)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"atoll": 1}, TypeError, "Did you mean 'atol'"),
        ({"opset": "18"}, TypeError, "opset must be a whole number"),
        ({"opset": 7}, ValueError, "cannot export this module at opset 7"),
        ({"rename": "a=b"}, TypeError, "`weights`, which is not given"),
        ({"input_names": ["a", "b"]}, ValueError, "input_names must give one name"),
        ({"output_names": "out"}, TypeError, "output_names must be a list"),
        ({"output_names": ["x"]}, ValueError, "cannot both be named 'x'"),
        ({"weights": "absent.pt"}, samemodel.Error, "does not exist"),
    ],
)
def test_bad_input(options, error, words, path):
    refusal(Net(), path, error, words, **options)


def test_weights_that_are_other_tensors_of_the_module_are_refused(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
    crossed = {"0.weight": model[1].weight, "1.weight": model[0].weight}
    with pytest.raises(ValueError, match="Pass a clone"):
        samemodel.export_onnx(model, torch.randn(2, 2), tmp_path / "model.onnx", weights=crossed)
    assert not torch.equal(model[0].weight, model[1].weight)


def test_only_an_earlier_export_is_replaced(path, tmp_path, monkeypatch):
    checkpoint, foreign = tmp_path / "last.pt", tmp_path / "foreign.onnx"
    torch.save(Net().state_dict(), checkpoint)
    torch.onnx.export(Net().eval(), (X,), foreign, external_data=False, verbose=False)
    for _ in range(2):
        assert samemodel.export_onnx(Net(), X, path)
    for target, weights in [(checkpoint, None), (checkpoint, checkpoint), (foreign, None), (path, path)]:
        before = target.read_bytes()
        with pytest.raises(FileExistsError):
            samemodel.export_onnx(Net(), X, target, weights)
        assert target.read_bytes() == before

    monkeypatch.setattr(_export, "SINGLE_FILE_BYTES", 1000)
    (side_file := tmp_path / "large.onnx.data").write_text("notes")
    with pytest.raises(FileExistsError):
        samemodel.export_onnx(nn.Linear(6, 500), X, tmp_path / "large.onnx")
    assert side_file.read_text() == "notes"
