"""Write the files that the benchmark reads: workloads.py FOLDER [WORKLOAD...]. All of them take 41 GB."""

import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from onnx import TensorProto, helper
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, MixtralConfig

import gguf_workloads

State = dict[str, torch.Tensor]

WIDTH = 2048
LAYER = {
    "q": (WIDTH, WIDTH),
    "k": (512, WIDTH),
    "v": (512, WIDTH),
    "o": (WIDTH, WIDTH),
    "gate": (8192, WIDTH),
    "up": (8192, WIDTH),
    "down": (WIDTH, 8192),
    "norm": (WIDTH,),
}


def noise(shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape).mul_(0.02).to(dtype)


def decoder(layers: int, vocabulary: int, dtype: torch.dtype) -> State:
    blocks = {f"layers.{n}.{part}": shape for n in range(layers) for part, shape in LAYER.items()}
    shapes = {"embed": (vocabulary, WIDTH)} | blocks
    return {f"{name}.weight": noise(shape, dtype) for name, shape in shapes.items()}


def write_pair(stem: Path, source: State, export: State) -> None:
    torch.save(source, stem.with_suffix(".pt"))
    save_file(export, stem.with_suffix(".safetensors"))


def exact(stem: Path, folder: Path) -> None:
    state = decoder(16, 128256, torch.bfloat16)
    write_pair(stem, state, state)


def cast(stem: Path, folder: Path) -> None:
    state = decoder(4, 32000, torch.float32)
    write_pair(stem, state, {name: value.bfloat16() for name, value in state.items()})


def drift(stem: Path, folder: Path) -> None:
    state = decoder(4, 32000, torch.bfloat16)
    write_pair(stem, state, {name: value + 1e-3 * torch.randn_like(value) for name, value in state.items()})


def many(stem: Path, folder: Path) -> None:
    state = {f"layers.{n // 1000}.experts.{n % 1000}.weight": torch.randn(32, 16) for n in range(100_000)}
    write_pair(stem, state, state)


def ported(stem: Path, folder: Path) -> None:
    """`exact` with every tensor renamed and every matrix transposed, and the rules that say so."""

    def new_name(name: str) -> str:
        return name.replace("layers.", "blocks.").replace(".weight", "_proj.kernel")

    make(folder, "exact")
    state = torch.load(folder / "exact.pt", mmap=True)
    save_file({new_name(name): v.t().contiguous() for name, v in state.items()}, stem.with_suffix(".safetensors"))
    rules = ["version = 1\n"]
    for part in ["embed", *LAYER]:
        name = "embed.weight" if part == "embed" else f"layers.{{n}}.{part}.weight"
        layout = "" if part == "norm" else "transpose = true\n"
        rules.append(f'[[rule]]\nsource = "{name}"\nexport = "{new_name(name)}"\n{layout}')
    stem.with_suffix(".toml").write_text("\n".join(rules))


def renamed(stem: Path, folder: Path) -> None:
    """`many` with every tensor renamed."""
    make(folder, "many")
    state = torch.load(folder / "many.pt")
    export = {name.replace("layers.", "blocks.").replace("experts.", "moe."): v for name, v in state.items()}
    save_file(export, stem.with_suffix(".safetensors"))


def huge(stem: Path, folder: Path) -> None:
    """One tensor of 4.1 GiB."""
    state = {"embed.weight": torch.cat([noise((4096, 16384)) for _ in range(33)])}
    write_pair(stem, state, state)


def strided(stem: Path, folder: Path) -> None:
    """A transposed view of 512 MiB against its row-major copy."""
    view = noise((16384, 16384)).t()
    write_pair(stem, {"embed.weight": view}, {"embed.weight": view.contiguous()})


def deflated(stem: Path, folder: Path) -> None:
    """One deflated zip record that holds 256 MiB."""
    write_deflated(stem, folder, {"embed.weight": noise((8192, 16384))})


def records(stem: Path, folder: Path) -> None:
    """A deflated checkpoint of 17 tensors and 260 MB."""
    write_deflated(stem, folder, decoder(2, 4000, torch.bfloat16))


def write_deflated(stem: Path, folder: Path, state: State) -> None:
    save_file(state, stem.with_suffix(".safetensors"))
    with tempfile.TemporaryFile(dir=folder) as stored:
        torch.save(state, stored)
        packed = zipfile.ZipFile(stem.with_suffix(".pt"), "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        with zipfile.ZipFile(stored) as plain, packed:
            for name in plain.namelist():
                with plain.open(name) as record, packed.open(name, "w") as copy:
                    shutil.copyfileobj(record, copy)


def write_graph(stem: Path, state: State, is_external: bool) -> None:
    """As tracing exports a decoder: each Linear weight is transposed, and known only by its node's scope."""
    save_file(state, stem.with_suffix(".safetensors"))
    nodes, initializers, value = [], [], "ids"
    for number, (name, weight) in enumerate(state.items()):
        module = name.removesuffix(".weight")
        op = "Gather" if module == "embed" else "MatMul" if weight.dim() == 2 else "Mul"
        if op == "MatMul":
            name, weight = f"onnx::MatMul_{number}", weight.t().contiguous()
        tensor = TensorProto(name=name, dims=weight.shape, data_type=TensorProto.FLOAT)
        if is_external:
            with stem.with_suffix(".data").open("ab") as side:
                place = {"location": Path(side.name).name, "offset": side.tell(), "length": weight.nbytes}
                side.write(weight.numpy().data)
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.extend(onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items())
        else:
            tensor.raw_data = weight.numpy().tobytes()
        initializers.append(tensor)
        inputs, value = [name, value] if op == "Gather" else [value, name], f"value_{number}"
        nodes.append(helper.make_node(op, inputs, [value], f"/{module}/{op}"))
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["length"])
    result = helper.make_tensor_value_info(value, TensorProto.FLOAT, ["length", WIDTH])
    model = helper.make_model(helper.make_graph(nodes, "decoder", [ids], [result], initializers))
    stem.with_suffix(".onnx").write_bytes(model.SerializeToString())


def graph(stem: Path, folder: Path) -> None:
    """0.7 GB of weights inside an ONNX file."""
    write_graph(stem, decoder(2, 32000, torch.float32), is_external=False)


def external(stem: Path, folder: Path) -> None:
    """2.5 GB of weights beside an ONNX file."""
    write_graph(stem, decoder(9, 32000, torch.float32), is_external=True)


def llama(stem: Path, folder: Path) -> None:
    """2 GB in bf16 as a folder, and as a GGUF file."""
    gguf_workloads.write_source(stem.with_suffix(".hf"))
    gguf_workloads.write_gguf(stem.with_suffix(".gguf"), stem.with_suffix(".hf"), torch.bfloat16)


def halved(stem: Path, folder: Path) -> None:
    """`llama` as a GGUF file in f16."""
    make(folder, "llama")
    gguf_workloads.write_gguf(stem.with_suffix(".gguf"), folder / "llama.hf", torch.float16)


def tied(stem: Path, folder: Path) -> None:
    """A head that equals the embedding, and that the export drops: pairing must read both."""
    state = decoder(1, 32000, torch.bfloat16)
    torch.save(state | {"lm_head.weight": state["embed.weight"].clone()}, stem.with_suffix(".pt"))
    save_file(state, stem.with_suffix(".safetensors"), {"lm_head.weight": "embed.weight"})


def averaged(stem: Path, folder: Path) -> None:
    """Live and averaged weights, of which the export holds the second: pairing must read them to choose."""
    live = decoder(1, 32000, torch.bfloat16)
    average = {name: value + 1e-3 * torch.randn_like(value) for name, value in live.items()}
    torch.save({"model": live, "ema": average}, stem.with_suffix(".pt"))
    save_file(average, stem.with_suffix(".safetensors"))


def flipped(stem: Path, folder: Path) -> None:
    """The source of `drift` with one value changed in its largest tensor, and one in a layer."""
    make(folder, "drift")
    state = torch.load(folder / "drift.pt")
    state["embed.weight"][20000, 7] += 1
    state["layers.2.up.weight"][5, 5] += 1
    save_file(state, stem.with_suffix(".safetensors"))


def experts(stem: Path, _: Path) -> None:
    """A Mixtral of 2 GB: its state dict, whose experts are fused, and its folder, which stores them one by one."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 9, "num_local_experts": 8}
    model = AutoModelForCausalLM.from_config(MixtralConfig(**sizes), dtype=torch.bfloat16)
    save_file(model.state_dict(), stem.with_suffix(".safetensors"))
    model.save_pretrained(stem.with_suffix(".hf"))


WORKLOADS: dict[str, Callable[[Path, Path], None]] = {
    recipe.__name__: recipe
    for recipe in (graph, external, exact, cast, drift, many, ported, renamed, huge, strided, deflated, llama, halved)
} | {recipe.__name__: recipe for recipe in (records, experts, tied, averaged, flipped)}


def make(folder: Path, name: str) -> None:
    """Write a workload unless it is there. It is staged, so that an interrupted run leaves no cut-off file."""
    if any(folder.glob(f"{name}.*")):
        return
    print(f"writing the {name} workload", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        WORKLOADS[name](Path(staging, name), folder)
        for file in Path(staging).iterdir():
            file.rename(folder / file.name)


if __name__ == "__main__":
    for workload in sys.argv[2:] or WORKLOADS:
        make(Path(sys.argv[1]), workload)
