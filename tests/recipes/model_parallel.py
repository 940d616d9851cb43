"""Megatron's and Meta's ranks, written by the real layers on the CPU. Needs megatron-core 0.16 and fairscale 0.4."""

import argparse
import contextlib
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from distributed import on_ranks
from kit import case, differs, edit_json, nudged, save_st, step, with_folder, write_json
from loader_kit import IDS, decoder

SIZES = {"num_layers": 4, "hidden_size": 8, "ffn_hidden_size": 6, "num_attention_heads": 4, "num_query_groups": 2}
SIZES |= {"kv_channels": 4, "normalization": "RMSNorm", "add_bias_linear": False}
TRACKER = "latest_checkpointed_iteration.txt"


def without_a_gpu():
    torch.jit.script = torch.compile = lambda function, **_: function
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None
    torch.Tensor.cuda = lambda tensor: tensor
    from megatron.core import tensor_parallel

    tensor_parallel.get_cuda_rng_tracker = lambda: argparse.Namespace(fork=contextlib.nullcontext)


def gpt(tensor, pipeline, tied, **more):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tensor, pipeline)
    sizes = SIZES | more | {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    gated = {"gated_linear_unit": True, "activation_func": nn.functional.silu, "layernorm_epsilon": 1e-5}
    config = TransformerConfig(**sizes, **gated, use_cpu_initialization=True, pipeline_dtype=torch.float32)
    ends = {"pre_process": parallel_state.is_pipeline_first_stage()}
    ends |= {"post_process": parallel_state.is_pipeline_last_stage(), "share_embeddings_and_output_weights": tied}
    layer = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm)
    model = GPTModel(config, layer, 20, 8, position_embedding_type="rope", **ends).eval()
    settings = {"swiglu": True, "group_query_attention": True, "norm_epsilon": 1e-5, "rotary_base": 10000}
    settings |= {"position_embedding_type": "rope", "untie_embeddings_and_output_weights": not tied}
    return model, argparse.Namespace(**sizes, **settings, padded_vocab_size=20)


def as_megatron(state):
    """The weights of a Llama or a Qwen as Megatron holds them on one rank, with four rows of padding."""
    padded = lambda name: torch.cat([state[name], torch.ones(4, 8)])  # noqa: E731
    made = {"embedding.word_embeddings.weight": padded("model.embed_tokens.weight")}
    made |= {
        "output_layer.weight": padded("lm_head.weight"),
        "decoder.final_layernorm.weight": state["model.norm.weight"],
    }
    names = {"input_layernorm": "input_layernorm", "post_attention_layernorm": "pre_mlp_layernorm"}
    names |= {"self_attn.o_proj": "self_attention.linear_proj", "mlp.down_proj": "mlp.linear_fc2"}
    names |= {f"self_attn.{part}_norm": f"self_attention.{part}_layernorm" for part in "qk"}
    for number in range(SIZES["num_layers"]):
        old, new = f"model.layers.{number}.", f"decoder.layers.{number}."
        made |= {f"{new}{b}.weight": state[f"{old}{a}.weight"] for a, b in names.items() if f"{old}{a}.weight" in state}
        made[f"{new}mlp.linear_fc1.weight"] = torch.cat([state[f"{old}mlp.{it}_proj.weight"] for it in ("gate", "up")])
        for kind in ("weight", "bias") if f"{old}self_attn.q_proj.bias" in state else ("weight",):
            parts = [state[f"{old}self_attn.{part}_proj.{kind}"].unflatten(0, (2, -1)) for part in "qkv"]
            made[f"{new}self_attention.linear_qkv.{kind}"] = torch.cat(parts, 1).flatten(0, 1)
    return made


def megatron(kind, tied, **more):
    """Save a model as `export`, and have Megatron shard it as `sharded`, then as the files of ranks in `ranks`."""
    sizes = {"num_hidden_layers": 4, "intermediate_size": 6, "num_attention_heads": 4, "rms_norm_eps": 1e-5}
    theirs = decoder(kind, tie_word_embeddings=tied, **sizes)
    theirs.save_pretrained("export")
    expected = theirs(IDS).logits

    def save_whole(_):
        without_a_gpu()
        from megatron.core import dist_checkpointing

        model, args = gpt(1, 1, tied, **more)
        state = as_megatron(theirs.state_dict())
        for name, parameter in model.named_parameters():
            parameter.data.copy_(state[name])
        assert torch.allclose(model(IDS, None, torch.ones(1, 1, 6, 6).triu(1).bool())[..., :16], expected, atol=1e-3)
        save_st(dict(model.named_parameters()), "whole.safetensors")
        Path("sharded/iter_0000100").mkdir(parents=True)
        dist_checkpointing.save({"args": args, "model": model.sharded_state_dict()}, "sharded/iter_0000100")

    def save_rank(rank):
        without_a_gpu()
        from megatron.core import dist_checkpointing

        model, args = gpt(2, 2, tied, **more)
        model.load_state_dict(
            dist_checkpointing.load({"model": model.sharded_state_dict()}, "sharded/iter_0000100")["model"]
        )
        saved = {"args": args, "checkpoint_version": 3.0, "iteration": 100}
        path = with_folder(f"ranks/iter_0000100/mp_rank_{rank % 2:02}_{rank // 2:03}/model_optim_rng.pt")
        torch.save(saved | {"model": model.state_dict_for_save_checkpoint()}, path)
        dist.barrier()

    on_ranks(1, save_whole)
    on_ranks(4, save_rank)
    for folder in ("sharded", "ranks"):
        Path(folder, TRACKER).write_text("100")
    yield step("compare ranks whole.safetensors", 0, "identical")
    for line in ("ranks export", "sharded export", "export ranks"):
        yield step(f"compare {line}", 0, "equivalent", counts={"missing": 0, "extra": 0})


def edit_rank(folder, file, name):
    shutil.copytree("ranks", folder)
    saved = torch.load(f"{folder}/{file}", weights_only=False)
    state = saved.get("model", saved)
    state[name] = nudged(state[name], -1)
    torch.save(saved, f"{folder}/{file}")


@case
def megatron_llama():
    """Tensor- and pipeline-parallel ranks are one model, which pairs with transformers' names. Every rank counts."""
    yield from megatron("llama", tied=False)
    last = "iter_0000100/mp_rank_01_001/model_optim_rng.pt"
    edit_rank("changed", last, "decoder.layers.1.mlp.linear_fc1.weight")
    yield step("compare changed export", 1, "different", entries={"model.layers.3.mlp.up_proj.weight": differs()})
    edit_rank("drifted", last, "decoder.final_layernorm.weight")
    yield step("check drifted", 1, "broken", codes=["replicas"])
    shutil.copytree("ranks", "lost", ignore=shutil.ignore_patterns("mp_rank_0?_001"))
    yield step("check lost", 1, "broken", codes=["lost-shard"], says=["mp_rank_00_001"])
    shutil.copytree("export", "other-base")
    edit_json("other-base/config.json", lambda config: config["rope_parameters"].update(rope_theta=5e5))
    yield step("compare ranks other-base", 1, "different", says=["rope_theta"])
    shutil.copy("export/config.json", shutil.copytree("ranks", "configured"))
    yield step("convert configured out", 0, "equivalent")
    yield step("compare export/model.safetensors out/model.safetensors", 0, "identical")


@case
def megatron_qwen():
    """Qwen2 has biases in its attention, and here a head that the last stage keeps as a copy of the embedding."""
    yield from megatron("qwen2", tied=True, add_qkv_bias=True)


@case
def megatron_qwen3():
    """Qwen3 normalises its queries and keys."""
    yield from megatron("qwen3", tied=False, qk_layernorm=True)


def save_consolidated(ranks, folder, by_vocabulary):
    def work(rank):
        from fairscale.nn.model_parallel import initialize, layers

        initialize.initialize_model_parallel(ranks)
        torch.manual_seed(0)  # Every rank draws each whole weight, and keeps its own part.
        column, row = layers.ColumnParallelLinear, layers.RowParallelLinear
        attention = {name: (row if name == "wo" else column)(8, 8, False) for name in ("wq", "wk", "wv", "wo")}
        feed = {"w1": column(8, 12, False), "w2": row(12, 8, False), "w3": column(8, 12, False)}
        layer = {"attention": nn.ModuleDict(attention), "feed_forward": nn.ModuleDict(feed), "ffn_norm": nn.RMSNorm(8)}
        table = (layers.VocabParallelEmbedding if by_vocabulary else layers.ParallelEmbedding)(16, 8)
        model = {"tok_embeddings": table, "layers": nn.ModuleList([nn.ModuleDict(layer)]), "norm": nn.RMSNorm(8)}
        model = nn.ModuleDict(model | {"output": column(8, 16, False)})
        torch.save(model.state_dict(), with_folder(f"{folder}/consolidated.{rank:02}.pth"))

    on_ranks(ranks, work)
    write_json(f"{folder}/params.json", {"dim": 8, "n_heads": 4, "n_layers": 1, "norm_eps": 1e-5, "vocab_size": -1})


@case
def meta():
    """Llama 2 splits its embedding by columns and Llama 3 by rows. The shapes tell how many ranks there should be."""
    save_consolidated(1, "one", by_vocabulary=True)
    save_consolidated(4, "by-rows", by_vocabulary=True)
    save_consolidated(2, "ranks", by_vocabulary=False)
    save_st(torch.load("one/consolidated.00.pth"), "whole.safetensors")
    for folder in ("one", "by-rows", "ranks"):
        yield step(
            f"compare {folder} whole.safetensors",
            0,
            "identical",
            counts={"compared": len(load_file("whole.safetensors"))},
        )
    edit_rank("changed", "consolidated.01.pth", "layers.0.attention.wo.weight")
    yield step("compare changed one", 1, "different", entries={"layers.0.attention.wo.weight": differs()})
    edit_rank("drifted", "consolidated.01.pth", "norm.weight")
    yield step("check drifted", 1, "broken", codes=["replicas"])
    shutil.copytree("ranks", "lost", ignore=shutil.ignore_patterns("*.01.pth"))
    yield step("check lost", 1, "broken", codes=["lost-shard"], says=["consolidated.01.pth"])
    edit_json("by-rows/params.json", lambda params: params.update(norm_eps=1e-6))
    yield step("compare ranks by-rows", 1, "different", says=["norm_eps"])
    yield step("compare ranks by-rows --ignore-setting norm_eps", 0, "identical")
