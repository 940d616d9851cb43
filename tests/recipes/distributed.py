"""torch.distributed.checkpoint folders, written by real ranks on loopback."""

import copy
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from kit import (
    MISSING,
    PASSES,
    case,
    copy_of,
    differs,
    equivalent,
    identical,
    nudged,
    save_st,
    step,
    without,
    write_json,
)

ROWS, COLUMNS = [Shard(0)], [Shard(1)]


def on_ranks(count, work):
    """Run `work(rank)` in one process for each rank. Forking spares each the import of torch."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def run(rank, rendezvous):
        dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=count)
        work(rank)
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(run, (f"{scratch}/meet",), count, start_method="fork")


def spread(state, placements, mesh_shape=None):
    """A tensor without the axis is sharded by its last, and a scalar is left whole."""
    mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),))

    def place(value):
        fitted = [Shard(min(it.dim, value.ndim - 1)) if it.is_shard() else it for it in placements]
        return distribute_tensor(value, mesh, fitted, src_data_rank=None)

    return {name: place(value) if value.ndim else value for name, value in state.items()}


def save(state, folder, ranks=2, placements=ROWS, mesh=None, beside=None, writer=None, **options):
    def work(_):
        whole = {"model": spread(state, placements, mesh), "step": 200, **(beside or {})}
        dcp.save(whole, storage_writer=dcp.FileSystemWriter(folder, **writer or {}), **options)

    on_ranks(ranks, work)


def small():
    return {"embed.weight": torch.randn(11, 7), "out.weight": torch.randn(5, 8).bfloat16(), "out.bias": torch.randn(2)}


def save_exports(state):
    save_st(state)
    save_st(state | {"embed.weight": nudged(state["embed.weight"], 9 * 7 + 6)}, "bad.safetensors")


def holds_small(folder):
    yield identical(3, f"compare {folder} b.safetensors")
    found = {"embed.weight": differs(mismatched=1, first_index=[9, 6])}
    yield step(f"compare {folder} bad.safetensors", 1, "different", entries=found)
    yield step(f"check {folder}", 0, "sound", counts={"tensors": 3, "elements": 119})


def edited(folder, edit, original="whole"):
    shutil.copytree(original, folder)
    metadata = pickle.loads(Path(folder, ".metadata").read_bytes())
    edit(metadata)
    Path(folder, ".metadata").write_bytes(pickle.dumps(metadata))


def rewritten(folder, file, edit, original="whole"):
    """`edit` returns the file's new bytes, or None to drop it."""
    shutil.copytree(original, folder)
    path = Path(folder, file)
    data = edit(path.read_bytes())
    path.unlink() if data is None else path.write_bytes(data)


def is_broken(folder, *says):
    for line in (f"check {folder}", f"compare {folder} b.safetensors"):
        yield step(line, 1, "broken", says=list(says))


@case
def any_sharding():
    """Rows, columns, a grid and replicas, unevenly and with ranks that get nothing, all hold one model."""
    state = small()
    save_exports(state)
    save(state, "rows")
    save(state, "columns", 3, COLUMNS)
    save(state, "grid", 4, [Shard(0), Shard(1)], (2, 2))
    save(state, "hybrid", 4, [Replicate(), Shard(0)], (2, 2))
    save(state, "later", beside={"step": 201})
    for folder in ("rows", "columns", "grid", "hybrid"):
        yield from holds_small(folder)
        yield identical(4, f"compare {folder} {copy_of(folder) if folder == 'columns' else 'columns'}")
    yield identical(3, "compare b.safetensors grid/.metadata")
    yield step("compare rows later", 1, "different", entries={"step": differs()})
    yield step("inspect grid --stats", 0, "sound", prints=[r"embed\.weight.*f32.*11.*7", r"step.*200"])
    yield step("compare rows/__0_0.distcp later/__0_0.distcp", 2, "error", says=["one rank's part.*folder, rows"])


@case
def every_writer():
    """Each way in which PyTorch can write the chunks."""
    state = small()
    save_exports(state)
    save(state, "zstd", placements=COLUMNS, writer={"_extensions": [ZStandard()]})
    save(state, "safetensors", 3, writer={"serialization_format": SerializationFormat.SAFETENSORS})
    save(state, "file-per-chunk", writer={"single_file_per_rank": False})
    save(state, "per-rank", 3, use_collectives=False)
    writer = dcp.HuggingFaceStorageWriter("hugging-face", save_distributed=True)
    on_ranks(3, lambda _: dcp.save(spread(state, COLUMNS), storage_writer=writer))
    for folder in ("zstd", "safetensors", "file-per-chunk", "per-rank"):
        yield from holds_small(folder)
        yield identical(4, f"compare {folder} {copy_of(folder) if folder == 'zstd' else 'zstd'}")
    yield from holds_small("hugging-face")

    rewritten("cut", "__1_0.distcp", lambda data: data[:-1], "safetensors")
    rewritten("garbled", "__1_0.distcp", lambda data: bytes(len(data)), "zstd")
    rewritten("no-table", "__2.metadata", lambda _: None, "per-rank")
    rewritten("no-shard", "shard-00002-model-00001-of-00001.safetensors", lambda _: None, "hugging-face")
    yield from is_broken("cut", "__1_0.distcp is truncated")
    yield from is_broken("garbled", "__1_0.distcp is damaged.*zstd")
    yield from is_broken("no-table", "lost a rank.*__2.metadata")
    yield from is_broken("no-shard", "lost a rank.*shard-00002-")
    Path("no-table/__2_0.distcp").rename("__2_0.distcp")
    shutil.copytree("no-table", "no-last-rank")
    Path("__2_0.distcp").rename("no-table/__2_0.distcp")
    yield from is_broken("no-last-rank", "gap")


@case
def pipeline_stages():
    """Where no table lists the tensors, the loss of whole ones shows in the numbers of the files."""
    state = {f"layers.{rank}.weight": torch.randn(2, 2) for rank in range(3)}
    save_st(state)

    def work(rank):
        own = {f"layers.{rank}.weight": state[f"layers.{rank}.weight"]}
        numbers = {name: 2 if name == "layers.2.weight" else 1 for name in state}
        dcp.save(own, storage_writer=dcp.HuggingFaceStorageWriter("whole", numbers, save_distributed=True))

    on_ranks(3, work)
    yield step("compare whole b.safetensors --strict", 0, "identical", says=["files of 3 ranks"])
    for folder, rank, number in (("no-first", 1, 1), ("no-second", 2, 1), ("no-file", 3, 2)):
        rewritten(folder, f"shard-{rank:05}-model-{number:05}-of-00002.safetensors", lambda _: None)
    yield from is_broken("no-first", "lacks shard-00001-")
    yield from is_broken("no-second", "lacks shard-00002-")
    yield from is_broken("no-file", "lacks .*00002-of-00002")


@case
def export_inside_its_checkpoint():
    """A folder stands for the export that was saved into it, so comparing the two is refused."""
    state = small()
    save(state, "run")
    save_st(state | {"out.bias": nudged(state["out.bias"])}, "run/model.safetensors")
    write_json("run/config.json", {})
    for line in ("compare run ./run/model.safetensors", "compare run/model.safetensors run"):
        yield step(line, 2, "error", says=["compared with itself.*path of .metadata"])
    yield step("compare run/.metadata run/model.safetensors", 1, "different", entries={"out.bias": differs()})


@case
def odd_contents():
    """Layouts, dtypes and values that are no tensors, against PyTorch's own consolidation and a plain save."""
    whole = {
        "model": {
            "turned": torch.randn(6, 4).t(),
            "channels_last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
            "scalar": torch.tensor(3),
            "empty": torch.zeros(0, 3),
            "mask": torch.tensor([True, False]),
            "f8": torch.randn(4).to(torch.float8_e4m3fn),
        },
        "history": [torch.randn(2), torch.randn(3)],
        "groups": [{"lr": 0.1, "betas": (0.9, 0.99), "names": ["a", "b"], "none": None, "nothing": []}],
        "pair": (torch.randn(2), "text"),
    }
    on_ranks(2, lambda _: dcp.save(whole, checkpoint_id="saved"))
    dcp_to_torch_save("saved", "joined.pt")
    torch.save(whole, "a.pt")
    torch.save(whole | {"pair": (nudged(whole["pair"][0]), "text")}, "bad.pt")
    yield identical(17, "compare saved a.pt")
    yield identical(17, "compare saved joined.pt")
    yield step("compare saved bad.pt", 1, "different", entries={"pair.0": differs()})
    yield step("check saved", 0, "sound")


@case
def faults():
    """A lost or cut file, a gap, an overlap, rot, and chunks that are not what the metadata says."""
    state = small()
    save_st(state)
    save(state, "whole")
    name = "model.embed.weight"

    def second(metadata):
        return metadata.state_dict_metadata[name].chunks[1]

    def stored(metadata, row):
        return metadata.storage_data[MetadataIndex(name, [row, 0])]

    def move_to(row):
        def edit(metadata):
            metadata.storage_data[MetadataIndex(name, [row, 0])] = metadata.storage_data.pop(
                MetadataIndex(name, [6, 0])
            )
            second(metadata).offsets = torch.Size([row, 0])

        return edit

    def exchange(metadata):
        one, other = stored(metadata, 0), stored(metadata, 6)
        one.__dict__, other.__dict__ = other.__dict__, one.__dict__

    value = state["embed.weight"][9].numpy().tobytes()
    rewritten("lost", "__1_0.distcp", lambda _: None)
    rewritten("cut", "__1_0.distcp", lambda data: data[:-1])
    rewritten("zeroed", "__1_0.distcp", lambda data: bytes(len(data)))
    rewritten("rotten", "__1_0.distcp", lambda data: data.replace(value, bytes([value[0] ^ 1]) + value[1:]))
    rewritten("unfinished", ".metadata", lambda _: None)
    rewritten("cut-table", ".metadata", lambda data: data[:-40])
    edited("gap", lambda it: it.state_dict_metadata[name].chunks.pop())
    edited("overlap", move_to(5))
    edited("outside", move_to(7))
    edited("twice", lambda it: it.state_dict_metadata[name].chunks.append(second(it)))
    edited("unplaced", lambda it: it.storage_data.pop(MetadataIndex(name, [6, 0])))
    edited("shared", lambda it: stored(it, 6).__dict__.update(stored(it, 0).__dict__))
    edited("exchanged", exchange)
    edited("retyped", lambda it: setattr(it.state_dict_metadata[name].properties, "dtype", torch.int32))
    edited("escape", lambda it: setattr(stored(it, 6), "relative_path", "../whole/__1_0.distcp"))
    edited("extension", lambda it: setattr(stored(it, 6), "transform_descriptors", ["stream.rot13/1"]))
    for folder, says in {
        "lost": "lost a rank.*__1_0.distcp",
        "cut": "__1_0.distcp is truncated",
        "zeroed": "__1_0.distcp is damaged",
        "rotten": "__1_0.distcp.*checksum.*embed.weight",
        "unfinished": "no .metadata",
        "cut-table": ".metadata is truncated",
        "gap": r"gap.*embed.weight at \[6, 0\]",
        "overlap": r"embed.weight overlap at \[5, 0\]",
        "outside": "lies outside model.embed.weight",
        "twice": r"overlap at \[6, 0\]",
        "unplaced": r"no file is named for the chunk at \[6, 0\]",
        "shared": "two chunks overlap at byte",
        "exchanged": r"holds f32 \[5, 7\] where.*f32 \[6, 7\]",
        "escape": "lies outside",
    }.items():
        yield from is_broken(folder, says)
    yield step("check retyped", 1, "broken", says=["holds f32.*i32"])
    yield step("inspect lost", 1, "broken", codes=["lost-shard"])
    yield step("inspect exchanged", 0, "sound")
    yield step("compare extension b.safetensors", 2, "error", entries={"embed.weight": {"status": "unread"}})


@case
def ranks_on_their_own():
    """Without collectives every rank writes what it shares. Weights must agree; a generator's state need not."""
    state = small()
    save_st(state)

    def work(rank):
        own = {"rng_state": torch.full((8,), rank, dtype=torch.uint8), "position": 10 * rank, "step": 5}
        dcp.save({"model": state, **own}, checkpoint_id="agreed", use_collectives=False)
        drifted = state | {"embed.weight": nudged(state["embed.weight"], 15)} if rank else state
        dcp.save({"model": drifted}, checkpoint_id="drifted", use_collectives=False)
        dcp.save({"model": state, **own, "position": 20 * rank}, checkpoint_id="moved", use_collectives=False)

    on_ranks(2, work)
    yield identical(3, "compare agreed b.safetensors")
    yield step("check agreed", 0, "sound")
    yield step("compare agreed moved", 1, "different", counts={"compared": 8}, entries={"position#1": differs()})
    yield from is_broken("drifted", r"copies of model.embed.weight.*differ at \[2, 1\]")


@case
def training_run():
    """FSDP with its optimizer, alone and as the subfolders that transformers' Trainer writes."""
    net = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 3))

    def work(rank):
        model = fully_shard(copy.deepcopy(net), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.AdamW(model.parameters())
        for folder in ("step-1", "step-2"):
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=folder)
        dcp.save({"model": weights}, checkpoint_id="trainer/pytorch_model_fsdp_0")
        dcp.save({"optimizer": moments}, checkpoint_id="trainer/optimizer_0")
        torch.save({"cpu": torch.get_rng_state()[:8].clone()}, f"trainer/rng_state_{rank}.pth")
        dcp.save(weights, checkpoint_id="released/ranks")
        full = {name: value.full_tensor() for name, value in weights.items()}
        if rank == 0:
            save_st(full)
            save_st(full, "released/model.safetensors")
            save_st(without(full, "1.bias"), "short.safetensors")

    on_ranks(2, work)
    dcp_to_torch_save("step-2", "joined.pt")
    for folder in ("step-2", "trainer", "released/ranks"):
        yield step(f"compare {folder} b.safetensors --strict", 0, "identical", counts={"compared": 4})
        yield step(f"check {folder} --strict", 0, "sound")
    yield step("compare trainer short.safetensors", 1, "different", counts={"missing": 1})
    yield step("compare step-2 joined.pt", 0, "identical")
    yield step("compare step-1 step-2", 1, "different", entries={"app.optim.state.0.weight.exp_avg": differs()})
    yield step("compare released b.safetensors", 1, "different", counts={"identical": 4, "missing": 4}, says=["ranks"])
    yield identical(4, "compare released b.safetensors --ignore ranks.*")


@case
def beside_other_files():
    """A small file at the top of a checkpoint must not hide the ranks' folders below it."""
    state = small()
    save_exports(state)
    for folder, weights in (("one", state), ("other", state | {"out.bias": nudged(state["out.bias"])})):
        on_ranks(2, lambda _, to=folder, it=weights: dcp.save(spread(it, ROWS), checkpoint_id=f"{to}/actor/model"))
        torch.save({"step": 7, "best_loss": torch.tensor(0.5)}, f"{folder}/extra.pt")
    yield step("compare one b.safetensors", 0, PASSES, counts={"compared": 3})
    yield step("compare one bad.safetensors", 1, "different", counts={"different": 1})
    yield step("compare one other", 1, "different", entries={"actor.model.out.bias": differs()})


@case
def resumed_run():
    """Checkpoints of one run, as tests/resume replays them, and --all-files on folders of several checkpoints."""
    net, batch = torch.nn.Linear(3, 2), torch.randn(4, 3)

    def train(start, steps, out, restores_optimizer=True):
        model = fully_shard(copy.deepcopy(net), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def state():
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

        if start:
            dcp.load(loaded := state(), checkpoint_id=f"{start}/ranks")
            moments = loaded["optimizer"]
            for moment in () if restores_optimizer else moments["state"].values():
                moment["momentum_buffer"].zero_()
            set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=moments)
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        dcp.save(state(), checkpoint_id=f"{out}/ranks")
        write_json(f"{out}/progress.json", {"step": int(out.split("-")[0])})

    on_ranks(2, lambda _: (train(None, 1, "1"), train(None, 3, "3")))
    on_ranks(2, lambda _: (train("1", 2, "3-resumed"), train("1", 2, "3-forgetful", restores_optimizer=False)))
    on_ranks(1, lambda _: train("3", 0, "3-on-one-rank"))
    for other in ("3-resumed", "3-on-one-rank"):
        yield step(f"compare 3 {other} --all-files --strict", 0, "identical")
    moment = "optimizer.state.weight.momentum_buffer"
    found = {f"ranks.{moment}": differs(), "progress.json.step": differs()}
    yield step("compare 1 3 --all-files", 1, "different", entries=found)
    yield step("compare 3/ranks 3-forgetful/ranks --all-files", 1, "different", entries={moment: differs()})
    rewritten("lost", "ranks/__1_0.distcp", lambda _: None, "3")
    yield step("compare 3 lost --all-files", 1, "broken", says=["__1_0.distcp"])


@case
def tied_models():
    """A checkpoint writes a tied tensor twice, and save_pretrained once."""
    import transformers

    sizes = {"vocab_size": 12, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "max_position_embeddings": 4}
    t5 = transformers.T5Config(vocab_size=12, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=1)
    models = {
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)),
        "bert": transformers.BertForMaskedLM(transformers.BertConfig(**sizes)),
        "t5": transformers.T5ForConditionalGeneration(t5),
    }
    for name, model in models.items():
        model.save_pretrained(f"{name}-export")
        save(model.state_dict(), name, 1)
        yield step(f"compare {name} {name}-export --strict", 0, PASSES)
    for name, key in (("llama", "lm_head.weight"), ("t5", "decoder.embed_tokens.weight")):
        state = models[name].state_dict()
        save(state | {key: nudged(state[key])}, f"{name}-untied", 1)
        yield step(f"compare {name} {name}-export", 0, PASSES, entries={key: equivalent("tie")})
        yield step(f"compare {name}-untied {name}-export", 1, "different", entries={key: MISSING})
