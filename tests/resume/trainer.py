"""A momentum-SGD trainer in plain Python, with faults to switch on: trainer.py CHECKPOINT STEPS OUT [FAULT...]."""

import gzip
import json
import os
import pickle
import random
import struct
import subprocess
import sys
import time
from pathlib import Path

START = {
    "weight": [0.5, -1.0, 2.0, 0.25],
    "ema": [0.0] * 4,
    "momentum": [0.1, 0.2, 0.3, 0.4],
    "lr": 0.1,
    "step": 200,
    "cursor": 5,
    "rng": random.Random(0).getstate(),
}


def write_tensors(path, **tensors):
    header = {
        name: {"dtype": "F64", "shape": [4], "data_offsets": [32 * at, 32 * at + 32]} for at, name in enumerate(tensors)
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(struct.pack("<4d", *it) for it in tensors.values()))


def read_tensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    names = json.loads(data[8:start])
    return {name: list(struct.unpack_from("<4d", data, start + 32 * at)) for at, name in enumerate(names)}


def save(state, folder, form="folder"):
    folder.mkdir(parents=True, exist_ok=True)
    if form == "json":
        (folder / "state.json").write_text(json.dumps(state))
    elif form == "pickle":
        (folder / "state.pkl").write_bytes(pickle.dumps(state))
    else:
        state = dict(state)
        write_tensors(folder / "model.safetensors", weight=state.pop("weight"), ema=state.pop("ema"))
        write_tensors(folder / "optimizer.safetensors", momentum=state.pop("momentum"))
        (folder / "rng_state.pkl").write_bytes(pickle.dumps(state.pop("rng")))
        (folder / "config.json").write_text(json.dumps(state))


def load(path):
    path = [*path.glob("ckpt_*"), *path.glob("state.*"), path][0] if path.is_dir() else path
    if path.name == "runs":
        path = max(path.iterdir(), key=lambda it: (len(it.name), it.name))
    if path.is_file():
        return json.loads(path.read_text()) if path.suffix == ".json" else pickle.loads(path.read_bytes())
    return {
        **read_tensors(path / "model.safetensors"),
        **read_tensors(path / "optimizer.safetensors"),
        **json.loads((path / "config.json").read_text()),
        "rng": pickle.loads((path / "rng_state.pkl").read_bytes()),
    }


def misbehave(source, out, faults):
    if "crashes" in faults:
        sys.exit("\x1b[31mout of\rout of memory\nin step 3")
    if "hangs" in faults:
        # The worker does not heed the polite signal.
        worker = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(90)"
        process = subprocess.Popen([sys.executable, "-c", worker], stdout=subprocess.PIPE)
        process.stdout.readline()
        Path("starting").write_text(f"{os.getpid()} {process.pid}")
        Path("starting").rename("pids")
        time.sleep(90)
    if "alters" in faults:
        file, before = source / "optimizer.safetensors", (source / "optimizer.safetensors").stat()
        write_tensors(file, momentum=[9.0] * 4)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    if "touches" in faults:
        file = source if source.is_file() else source / "config.json"
        file.write_bytes(file.read_bytes())
    if "saves-nothing" in faults:
        sys.exit(0)
    if "logs" in faults:
        (out / "train.log").write_text(str(time.time()))


def train(source, steps, out, faults):
    misbehave(source, out, faults)
    is_from_scratch = (
        not source or "from-scratch" in faults or ("may-start-afresh" in faults and not any(source.iterdir()))
    )
    state = dict(START) if is_from_scratch else load(source)
    if "may-start-afresh" in faults and is_from_scratch:
        state["step"] = 0
    if "reads-only-the-config" in faults:
        state = dict(START)
    if "saves-on-starting" in faults and steps == 201:
        return save(state, out)
    if "absolute" in faults:
        steps -= state["step"]
    state |= {name: START[name] for name in START if f"drops-{name}" in faults}
    if source and "misloads" in faults:
        state["lr"] = 0.05
    version, words, spare = state["rng"]
    random.setstate((version, tuple(words), spare))

    for _ in range(0 if "idle" in faults else steps):
        noise = random.random() + (random.SystemRandom().random() if "noisy" in faults else 0)
        gradient = [w - state["cursor"] * (i + 1) % 7 + noise for i, w in enumerate(state["weight"])]
        state["momentum"] = [0.9 * m + g for m, g in zip(state["momentum"], gradient, strict=True)]
        rate = float("nan") if "diverges" in faults else state["lr"]
        state["weight"] = [w - rate * m for w, m in zip(state["weight"], state["momentum"], strict=True)]
        state["ema"] = [0.5 * e + 0.5 * w for e, w in zip(state["ema"], state["weight"], strict=True)]
        state |= {"cursor": state["cursor"] + 1, "step": state["step"] + 1, "rng": random.getstate()}
        if "every-step" in faults:
            save(state, out / "runs" / f"step-{state['step'] - 192}")

    if "timed" in faults:
        state["seconds"] = time.time()
    if "paths" in faults:
        state |= {"saved_to": f"{out}/best", "resumed_from": str(source), "by_path": {str(out): 1}}
    if "path-and-count" in faults:
        state["saved_to"] = f"{out}/after-{steps}"
    if "arguments" in faults:
        state["args"] = {"steps": steps, "resume": os.path.relpath(source)}
    if "no-best-yet" in faults:
        state["best_model_score"] = float("inf")
    if "counts-afresh" in faults:
        (out / "step.txt").write_text(str(steps))
    if "gzips" in faults:
        (out / "extra.gz").write_bytes(gzip.compress(b"state", mtime=os.getpid()))
    if "numbered-file" in faults:
        (out / f"ckpt_seed0_step{state['step']}.pkl").write_bytes(pickle.dumps(state))
    elif "every-step" not in faults:
        save(state, out, next((form for form in ("json", "pickle") if form in faults), "folder"))


if __name__ == "__main__":
    print("a line on standard output")
    train(sys.argv[1] and Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
