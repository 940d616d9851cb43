"""Each library's quantiser, as a function of a source folder, an output folder and token ids; and faults to plant.

Needs the libraries of tests/recipes/quantizers.txt. No GPU is needed.
"""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

os.environ |= {"TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2", "HF_HUB_DISABLE_TELEMETRY": "1"}

import tokenizers
import torch
import transformers as tf
from safetensors import safe_open
from safetensors.torch import load_file

from kit import edit_json, read_json, save_st, step

KEPT = ("config.json", "model.safetensors")


def load(folder, **how):
    return tf.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **how)


def tokenizer():
    """The quantisers ask for one, although they are given token ids."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{n}": n for n in range(32)}, "t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", bos_token="t1", eos_token="t2")


def quantizer(work):
    """`work` reads `source` and writes `out` in a scratch folder, since the quantisers leave logs around."""

    def configure(*args, **options):
        def run(source, export, samples):
            source, export = Path(source).resolve(), Path(export).resolve()
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                shutil.copytree(source, "source")
                tokenizer().save_pretrained("source")
                work(samples, *args, **options)
                export.mkdir(parents=True)
                for name in KEPT:
                    shutil.copyfile(next(Path("out").rglob(name)), export / name)

        return run

    return configure


@quantizer
def llmcompressor(samples, preset, methods=(), ignore=("lm_head",), **weights):
    """`methods` are some of smoothquant and gptq; `weights` changes the preset's settings for weights."""
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    group = preset_name_to_scheme(preset, ["Linear"])
    group.weights = QuantizationArgs(**group.weights.model_dump() | weights)
    if group.weights.block_structure:
        group.input_activations.group_size = group.weights.block_structure[1]
    last = GPTQModifier if "gptq" in methods else QuantizationModifier
    recipe = [SmoothQuantModifier(smoothing_strength=0.8)] if "smoothquant" in methods else []
    recipe.append(last(config_groups={"group_0": group}, ignore=list(ignore)))
    needs_samples = methods or (group.input_activations and group.input_activations.dynamic is not True)
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in samples]
    model = load("source")
    dataset = torch.utils.data.DataLoader(rows) if needs_samples else None
    oneshot(model=model, processor=tokenizer(), dataset=dataset, recipe=recipe)
    model.save_pretrained("out", save_compressed=True)


@quantizer
def auto_round(samples, layout, iters=0, **how):
    """With no `iters` this is plain rounding."""
    from auto_round import AutoRound

    tuning = {"dataset": list(samples[:, None]), "nsamples": len(samples), "seqlen": samples.shape[1], "batch_size": 1}
    how |= tuning if iters else {"disable_opt_rtn": True}
    rounder = AutoRound(load("source"), tokenizer(), iters=iters, device_map="cpu", **how)
    rounder.quantize_and_save("out", format=layout)


@quantizer
def gptqmodel(samples, method, **how):
    from gptqmodel import GPTQModel
    from gptqmodel.quantization.config import AWQConfig, GPTQConfig

    config = {"gptq": GPTQConfig, "awq": AWQConfig}[method](**how)
    config.device, config.offload_to_disk, config.offload_to_disk_path = "cpu", False, None
    model = GPTQModel.load("source", config, dtype=load("source").dtype)
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in samples.tolist()])
    model.save("out")


@quantizer
def on_load(_, make_config):
    load("source", quantization_config=make_config()).save_pretrained("out")


def bitsandbytes(**how):
    return on_load(lambda: tf.BitsAndBytesConfig(**how))


def torchao(make_config):
    """`make_config` is given the module torchao.quantization."""
    return on_load(lambda: tf.TorchAoConfig(make_config(__import__("torchao.quantization").quantization)))


@quantizer
def mlx(_, **how):
    import mlx_lm

    mlx_lm.convert("source", "out", quantize=True, **how)


PROBE = torch.arange(32).view(2, -1)
SAMPLES = torch.randint(32, (16, 32), generator=torch.Generator().manual_seed(0))
FLAG = "--allow-quantized"


def tiny(model_type="llama", layers=1, outliers=False, **more):
    """`outliers` gives the norms a few large channels, which is what AWQ and SmoothQuant act on."""
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 64}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(model_type, **sizes | heads | tokens | more))
    for name, value in model.named_parameters():
        value.data.normal_(*(1, 0.1) if "norm" in name or ".ln" in name else (0, 0.3 if "embed" in name else 0.05))
        if outliers and "layernorm" in name:
            value.data[torch.randperm(64)[:3]] *= 6
    return model.eval()


def save_source(model, dtype=torch.bfloat16, folder="source"):
    model.bfloat16().to(dtype).save_pretrained(folder)  # auto-round passes a float16 model through bfloat16.
    Path(folder, "generation_config.json").unlink()


@torch.no_grad()
def logits(folder):
    """What the folder's loader computes. Fails if that leaves a weight unloaded."""
    if "quantization" in read_json(f"{folder}/config.json"):
        import mlx.core as mx
        from mlx_lm.utils import load_model

        return torch.tensor(load_model(Path(folder))[0](mx.array(PROBE.tolist())).tolist())
    model, info = load(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    return model(PROBE).logits.float()


def distance(folder, source="source"):
    expected = logits(source)
    return ((logits(folder) - expected).norm() / expected.norm()).item()


def twin(folder, of, tensors=None, config=None):
    """A copy whose `tensors` or `config` were edited in place, and which the loader fails on or gets wrong."""
    path = shutil.copytree(of, Path(folder)) / "model.safetensors"
    if tensors:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        state = load_file(path)
        tensors(state)
        save_st(state, path, metadata)
    if config:
        edit_json(f"{folder}/config.json", config)
    noise = distance(of)
    try:
        found = distance(folder)
    except Exception:  # noqa: BLE001
        return folder
    assert not found <= noise, (folder, found, noise)
    return folder


def change(pattern, how):
    """`how(value, name, state)` gives the new value of each tensor whose name matches, or None to lose it."""

    def edit(state):
        edited = {name: how(value, name, state) for name, value in state.items() if re.search(pattern, name)}
        assert edited, list(state)
        for name, value in edited.items():
            state.pop(name) if value is None else state.update({name: value})

    return edit


def lose(pattern):
    return change(pattern, lambda *_: None)


def exchange(one, other, pattern=""):
    def partner(_, name, state):
        return state[name.replace(one, other) if one in name else name.replace(other, one)]

    return change(f"({re.escape(one)}|{re.escape(other)}).*{pattern}", partner)


def name_experts_as_published(folder):
    """llm-compressor saves Mixtral's experts under names that no loader reads."""
    names = {"gate": "w1", "down": "w2", "up": "w3"}
    rename = lambda name: re.sub(r"(sparse_moe.*\.)(\w+)_proj", lambda it: it[1] + names[it[2]], name)  # noqa: E731
    path = f"{folder}/model.safetensors"
    save_st({rename(name): value for name, value in load_file(path).items()}, path)


def nibbles(words, how):
    """Edit the eight 4-bit codes of each int32, given along a new last axis from the lowest up."""
    shifts = torch.arange(0, 32, 4)
    return (how(words.long()[..., None] >> shifts & 15) << shifts).sum(-1).int()


def setting(**changes):
    return lambda config: config["quantization_config"].update(changes)


def close(export, source="source", **expected):
    return step(f"compare {source} {export} {FLAG}", 0, "close", counts={"missing": 0, "extra": 0}, **expected)


def different(export, **expected):
    return step(f"compare source {export} {FLAG}", 1, "different", **expected)


def broken(export, *says):
    yield step(f"compare source {export} {FLAG}", 1, "broken", says=list(says))
    yield step(f"check {export}", 1, "broken", says=list(says))


def unsettled(export, *says):
    return step(f"compare source {export} {FLAG}", 2, "error", says=[*says, "parity"])
