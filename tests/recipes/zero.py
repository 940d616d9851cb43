"""DeepSpeed ZeRO checkpoints, written by real ranks on the CPU. Needs deepspeed 0.20, built with DS_BUILD_OPS=0."""

import os
import shutil
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as zero_to_fp32
from torch import nn

from distributed import on_ranks
from kit import case, differs, nudged, save_st, step, without


class Language(nn.Module):
    """Odd sizes, so that no partition ends where a tensor does; a scalar, a buffer, a tie and a frozen weight."""

    def __init__(self):
        super().__init__()
        self.embed, self.hidden, self.head = nn.Embedding(11, 7), nn.Linear(7, 7), nn.Linear(7, 11)
        self.mix, self.temperature = nn.Linear(7, 7, bias=False), nn.Parameter(torch.tensor(0.7))
        self.register_buffer("gain", torch.rand(7) + 0.5)
        self.head.weight = self.embed.weight
        self.hidden.weight.requires_grad = False

    def forward(self, ids):
        hidden = self.mix(self.hidden(self.embed(ids)).tanh()) * self.gain.to(self.temperature.dtype)
        return nn.functional.cross_entropy((self.head(hidden) * self.temperature).float(), ids)


def train(ranks, saves=(2,), bf16=False, **zero):
    def work(rank):
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks)}
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # Plain gloo needs no compiler.
        model = Language()
        learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [{"params": [it for it in learned if (it.ndim > 1) == is_matrix]} for is_matrix in (True, False)]
        buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": bf16}, "zero_optimization": zero | buckets}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.05), config=config)
        torch.manual_seed(rank)
        for done in range(1, max(saves) + 1):
            engine.backward(engine(torch.randint(11, (4,))))
            engine.step()
            if done in saves:
                engine.save_checkpoint("run")
        dist.barrier()

    on_ranks(ranks, work)
    # DeepSpeed copies its own scripts into each checkpoint.
    for script in Path("run").glob("*.py"):
        script.unlink()


def consolidates(ranks, **options):
    train(ranks, **options)
    state = zero_to_fp32("run")
    if options["stage"] == 1:  # DeepSpeed's script leaves the frozen weight out, though its engine loads it.
        assert "hidden.weight" not in state
        module = torch.load("run/global_step2/mp_rank_00_model_states.pt", weights_only=False)["module"]
        state["hidden.weight"] = module["hidden.weight"]
    Language().load_state_dict(state)
    save_st(state, "whole.safetensors")
    save_st(without(state, "head.weight"), "tied.safetensors")
    save_st(state | {"mix.weight": nudged(state["mix.weight"], -1)}, "changed.safetensors")
    yield step("compare run whole.safetensors", 0, "identical", counts={"compared": len(state)})
    yield step("compare run tied.safetensors", 0, "equivalent")
    yield step("compare run changed.safetensors", 1, "different", entries={"mix.weight": differs(mismatched=1)})
    yield step("check run", 0, "sound")
    yield step("convert run out", 0, "identical")
    yield step("compare whole.safetensors out", 0, "identical")
    shutil.copytree("run/global_step2", "lost", ignore=shutil.ignore_patterns(f"*zero_pp_rank_{ranks - 1}_*optim*"))
    yield step("check lost", 1, "broken", codes=["lost-shard"], says=[f"zero_pp_rank_{ranks - 1}"])


@case
def stage_1():
    """The ranks' partitions join into what zero_to_fp32 gives. Without the last rank, the checkpoint is broken."""
    yield from consolidates(3, stage=1)


@case
def stage_2():
    """In bf16, the model is the f32 copy in the optimizer's files, at the step that `latest` names."""
    yield from consolidates(2, stage=2, bf16=True, saves=(1, 2))
    save_st(zero_to_fp32("run", "global_step1"), "earlier.safetensors")
    yield step("compare run/latest earlier.safetensors", 1, "different", entries={"mix.weight": differs()})
    yield step("compare run/global_step1 earlier.safetensors", 0, "identical")
    rank = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    yield {"overwrite": f"run/global_step2/{rank}", "with": f"run/global_step1/{rank}"}
    yield step("check run", 1, "broken", says=["different steps"])


@case
def stage_3():
    """Each rank holds a padded slice of every parameter, frozen ones included, in subgroups of its own."""
    yield from consolidates(3, stage=3, sub_group_size=10)
