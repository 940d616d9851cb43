"""Time `samemodel compare` of a checkpoint with a graph whose nodes have no names. Needs onnx and safetensors.

Each layer is a MatMul with an anonymous weight, an Add of a named bias, and a Relu. Pairing should take linear time.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

WIDTH = 4
TARGET_SECONDS = 5


def write(folder: Path, count: int, has_biases: bool) -> None:
    random, state, nodes, stored, value = np.random.default_rng(0), {}, [], [], "x"
    for layer in range(count // (2 + has_biases)):
        weight = state[f"layers.{layer}.weight"] = random.standard_normal((WIDTH, WIDTH), np.float32)
        stored.append(numpy_helper.from_array(weight.T.copy(), f"onnx::MatMul_{layer}"))
        steps = [("MatMul", [stored[-1].name])]
        if has_biases:
            bias = state[f"layers.{layer}.bias"] = random.standard_normal(WIDTH, np.float32)
            stored.append(numpy_helper.from_array(bias, f"layers.{layer}.bias"))
            steps.append(("Add", [stored[-1].name]))
        for op, operands in [*steps, ("Relu", [])]:
            nodes.append(helper.make_node(op, [value, *operands], [value := f"{op}_{layer}"]))
    given, result = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, WIDTH]) for name in ("x", value))
    onnx.save(helper.make_model(helper.make_graph(nodes, "main", [given], [result], stored)), folder / "model.onnx")
    save_file(state, folder / "source.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--nodes", type=int, nargs="+", default=[2_000, 20_000, 200_000])
    arguments = parser.parse_args()
    print(f"| Nodes | Weights are placed by | Seconds (target: {TARGET_SECONDS} at 200,000) |\n|---|---|---|")
    # Without biases only the values pair the weights, which leaves no verdict.
    for has_biases, placed_by, expected in ((True, "their biases", 0), (False, "their values", 2)):
        for count in arguments.nodes:
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), count, has_biases)
                line = [arguments.binary, "compare", f"{folder}/source.safetensors", f"{folder}/model.onnx"]
                start = time.perf_counter()
                done = subprocess.run(line, capture_output=True, text=True, check=False)
                seconds = time.perf_counter() - start
            if done.returncode != expected:
                raise SystemExit(f"Exit {done.returncode}, not {expected}:\n{done.stdout[-2000:]}")
            print(f"| {count:,} | {placed_by} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
