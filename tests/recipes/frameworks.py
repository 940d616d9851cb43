"""Files of Keras, Flax, Orbax and NeMo. Needs keras 3.16, h5py 3.16, flax 0.12 and orbax-checkpoint 0.12."""

import io
import os
import shutil
import tarfile
from pathlib import Path

os.environ |= {"KERAS_BACKEND": "torch", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}

import h5py
import jax
import keras
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
import torch
from flax import serialization, traverse_util

from kit import case, differs, nudged, save_st, step, weights, with_folder


def as_torch(array):
    array = np.array(array)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def is_read_as(path, arrays, twin="twin.safetensors"):
    save_st({name: as_torch(array) for name, array in arrays.items()}, twin)
    return step(f"compare {path} {twin}", 0, "identical", counts={"compared": len(arrays)})


def is_broken_when_cut(path):
    data = Path(path).read_bytes()
    Path(f"cut-{path}").write_bytes(data[: len(data) // 3])
    return step(f"check cut-{path}", 1, "broken", says=["truncated|damaged"])


def datasets(path):
    names = []
    with h5py.File(path) as file:
        file.visit(names.append)
        return {name.replace("/", "."): file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def network(activation="tanh", dtype=None):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    inputs = keras.Input((5, 5, 3))
    pooled = layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3, bias_initializer="normal", dtype=dtype)(inputs))
    return keras.Model(inputs, layers.Dense(3, activation, bias_initializer="normal", dtype=dtype)(pooled))


@case
def keras_files():
    """Keras's three formats are read as h5py reads them, and the layers' settings count, but not their numbering."""
    model = network()
    model.save_weights("a.weights.h5")
    yield is_read_as("a.weights.h5", datasets("a.weights.h5"))
    model.save("a.keras")
    yield step("compare a.keras a.weights.h5", 0, "identical", codes=["settings-skipped"])
    network().save("again.keras")
    yield step("compare a.keras again.keras", 0, "identical")
    yield is_broken_when_cut("a.weights.h5")
    for suffix in ("keras", "h5"):
        for activation in ("tanh", "relu"):
            keras.backend.clear_session()
            network(activation).save(f"{activation}.{suffix}")
        yield step(f"compare tanh.{suffix} relu.{suffix}", 1, "different", says=["activation"])
    yield is_read_as("tanh.h5", datasets("tanh.h5"), "legacy.safetensors")
    network(dtype="bfloat16").save_weights("half.weights.h5")
    halves = {name: array.view(ml_dtypes.bfloat16) for name, array in datasets("half.weights.h5").items()}
    yield is_read_as("half.weights.h5", halves, "half.safetensors")


@case
def keras_with_an_optimizer():
    """The optimizer's variables are training state, which `convert` leaves out."""
    model = network()
    model.compile("adam", "mse")
    model.train_on_batch(np.ones((2, 5, 5, 3)), np.ones((2, 3)))
    model.save("trained.keras")
    yield step("convert trained.keras out.safetensors", 0, ["identical", "equivalent"])
    yield step("inspect out.safetensors", 0, "sound", counts={"tensors": len(model.weights)})


@case
def hdf5_layouts():
    """Each type in either byte order, a group of many levels, and both generations of the format. Chunks are unread."""
    values = np.random.default_rng(0).uniform(0, 100, (2, 3))
    arrays = {order + kind: values.astype(order + kind) for order in "<>" for kind in ("f2", "f4", "f8", "i2", "i8")}
    arrays |= {"u1": values.astype("u1"), "flags": values > 50, "scalar": np.float32(3), "none": np.zeros((0, 2))}
    for name, version, count in (("old", "earliest", 150), ("new", "latest", 5)):
        with h5py.File(f"{name}.h5", "w", libver=version) as file:
            for number, (key, array) in enumerate(arrays.items()):
                file[f"{number // 5}/{key}"] = array
            file["many/0"] = values
            for number in range(1, count):
                file[f"many/{number}"] = file["many/0"]
        with h5py.File(f"{name}.h5") as file:
            links = {f"many.{number}": file[f"many/{number}"][()] for number in range(count)}
        yield is_read_as(f"{name}.h5", datasets(f"{name}.h5") | links, f"{name}.safetensors")
    with h5py.File("chunked.h5", "w") as file:
        file.create_dataset("weight", data=values, compression="gzip")
    yield step("check chunked.h5", 2, "error", codes=["unread"])


def tree():
    normal = np.random.default_rng(0).normal
    embed = {"embedding": normal(size=(10, 6)).astype(ml_dtypes.bfloat16)}
    hidden = {"kernel": normal(size=(32, 24)).astype("f4"), "bias": np.zeros(6, "f4")}
    return {"params": {"embed": embed, "hidden": hidden, "ids": np.arange(4, dtype="i4")}}


def flat(tree):
    return traverse_util.flatten_dict(tree, sep=".")


@case
def flax_files():
    """A tree of arrays, also cut into the chunks of a huge array, and a train state around it."""
    Path("a.msgpack").write_bytes(serialization.to_bytes(tree()))
    yield is_read_as("a.msgpack", flat(tree()))
    yield is_broken_when_cut("a.msgpack")
    state = tree() | {"step": 3, "opt_state": {"0": {"count": np.int32(3), "mu": tree()["params"]}, "1": {}}}
    Path("checkpoint_3").write_bytes(serialization.to_bytes(state))
    yield step("compare checkpoint_3 twin.safetensors", 0, ["identical", "equivalent"])
    serialization.MAX_CHUNK_SIZE = 1000
    Path("chunked.msgpack").write_bytes(serialization.to_bytes(tree()))
    yield step("compare chunked.msgpack twin.safetensors", 0, "identical")


@case
def orbax_folders():
    """Sharded arrays in Zarr 2 and 3, in plain folders and in OCDBT, whose tree may have many levels."""
    params = jax.tree.map(jax.numpy.asarray, tree())
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    hidden = params["params"]["hidden"]
    hidden["kernel"] = jax.device_put(hidden["kernel"], jax.NamedSharding(mesh, jax.P("x", "y")))
    for name, is_ocdbt, is_third in (("ocdbt2", 1, 0), ("ocdbt3", 1, 1), ("plain2", 0, 0), ("plain3", 0, 1)):
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=bool(is_ocdbt), use_zarr3=bool(is_third))
        ocp.Checkpointer(handler).save(Path(name).resolve(), params)
        Path(name, "commit_success.txt").unlink(missing_ok=True)  # It holds the folder's whole path.
        yield is_read_as(name, flat(tree()))

    shutil.copytree("ocdbt2", "deep", ignore=shutil.ignore_patterns("d", "*ocdbt*"))
    old = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{Path.cwd()}/ocdbt2"}).result()
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 30}
    new = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{Path.cwd()}/deep", "config": config}).result()
    with tensorstore.Transaction(atomic=True) as together:
        for key in old.list().result():
            new.with_transaction(together)[key] = old[key]
    assert tensorstore.ocdbt.dump(new.base).result()["versions"][-1]["root_height"] > 0
    yield step("compare deep twin.safetensors", 0, "identical")
    yield step("compare ocdbt2 ocdbt3 --all-files", 0, "identical")

    shutil.copytree("plain2", "lost-chunk", ignore=shutil.ignore_patterns("1.1"))
    yield step("check lost-chunk", 1, "broken", codes=["chunks"], says=["kernel"])
    shutil.copytree("ocdbt2", "lost-data", ignore=shutil.ignore_patterns("d", "ocdbt.process_0"))
    yield step("check lost-data", 1, "broken", codes=["lost-shard"])


@case
def nemo_archives():
    """A tar of a config and a state dict, plain or gzipped. This recipe packs them itself, without NeMo."""

    def pack(path, state, mode="w", rate=16000, data="a"):
        buffer = io.BytesIO()
        torch.save(state, buffer)
        config = f"preprocessor:\n  sample_rate: {rate}\ntrain_ds:\n  manifest_filepath: {data}\n".encode()
        with tarfile.open(path, mode) as archive:
            for name, content in (("./model_config.yaml", config), ("./model_weights.ckpt", buffer.getvalue())):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

    state = weights()
    pack("a.nemo", state)
    pack("packed.nemo", state, "w:gz", data="b")
    pack("changed.nemo", state | {"out.weight": nudged(state["out.weight"])})
    pack("slower.nemo", state, rate=8000)
    yield is_read_as("a.nemo", {name: value.numpy() for name, value in state.items()})
    yield step("compare a.nemo packed.nemo", 0, "identical")
    yield step("compare a.nemo changed.nemo", 1, "different", entries={"out.weight": differs()})
    yield step("compare a.nemo slower.nemo", 1, "different", says=["sample_rate"])
    yield is_broken_when_cut("a.nemo")
    yield is_broken_when_cut("packed.nemo")


@case
def formats_that_are_not_read():
    """Each is named, as a file and as a folder, and none is called broken. These files hold only their signatures."""
    files = {
        "TensorFlow": ("saved_model.pb", b"\x08\x01\x12\x04\x0a\x02\x0a\x00"),
        "TFLite": ("model.tflite", b"\x1c\0\0\0TFL3" + bytes(24)),
        "OpenVINO": ("openvino_model.xml", b'<?xml version="1.0"?>\n<net name="net" version="11">'),
        "Core.ML": ("model.mlmodel", b"\x08\x04\x12\x04\x0a\x02\x0a\x00"),
        "ExecuTorch": ("model.pte", b"\x20\0\0\0ET12" + bytes(24)),
    }
    for framework, (name, content) in files.items():
        with_folder(f"{framework}/{name}").write_bytes(content)
        for path in (framework, f"{framework}/{name}"):
            yield step(f"check {path}", 2, "error", codes=["unsupported"], says=[f"this is an? {framework}"])


@case
def copies_for_other_frameworks():
    """Flax weights beside those of PyTorch are another program's copy, and no part of the model."""
    for folder in ("a", "b"):
        save_st({"hidden.weight": as_torch(tree()["params"]["hidden"]["kernel"]).T}, f"{folder}/model.safetensors")
    Path("a/flax_model.msgpack").write_bytes(serialization.to_bytes(tree()))
    yield step("compare a b", 0, "identical", codes=["skipped-file"])
