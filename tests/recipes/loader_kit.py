"""What the recipes about loaders share: tiny transformers models, and what the real loader makes of a folder.

A recipe asks the loader before it states a verdict.
"""

import copy
import shutil
from pathlib import Path

import peft
import torch
import transformers as tf

from kit import read_json, save_st, without, write_json

IDS = torch.tensor([[1, 5, 9, 3, 7, 2]])
WORDS = {"input_ids": IDS}
SMALLEST = {
    "vocab_size": 6,
    "hidden_size": 4,
    "intermediate_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 2,
}
CORPUS = ["the cat sat on the mat", "a dog ran to the barn", "the rat ate 12 oats", "Tom and Ann met at ten"]


def shaken(model):
    """No norm stays at one and no bias at zero, so a weight that is not loaded shows in the outputs."""
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    return model.eval()


def decoder(kind="llama", **more):
    sizes = {
        "vocab_size": 16,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "tie_word_embeddings": False,
    }
    return shaken(tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **sizes | more)))


def encoder(auto=tf.AutoModel, kind="bert", **more):
    sizes = {
        "vocab_size": 16,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 16,
    }
    return shaken(auto.from_config(tf.AutoConfig.for_model(kind, **sizes | more)))


def loads(folder, model, auto=tf.AutoModelForCausalLM, inputs=WORDS, atol=0.0, **options):
    """`same` or `other` by the outputs; `broken` if loading fails or leaves a weight at its random start."""
    try:
        loaded, info = auto.from_pretrained(folder, output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError, ImportError, AssertionError):
        return "broken"
    if info["missing_keys"]:
        return "broken"
    ours, theirs = (it(**inputs)[0].float() for it in (loaded.eval(), model))
    return "same" if ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=0, atol=atol) else "other"


def edit(path, *dropped, **changed):
    write_json(path, without(read_json(path), *dropped) | changed)


def twin(source, folder, state=None, drop=(), **config):
    """A copy of a folder, with other weights or other keys in config.json."""
    shutil.copytree(source, folder)
    if state is not None:
        save_st(state, f"{folder}/model.safetensors")
    if drop or config:
        edit(f"{folder}/config.json", *drop, **config)
    return Path(folder)


def export(model, folder, state=None, **config):
    """The model's settings beside the given weights, as a conversion script writes them."""
    model.save_pretrained(folder)
    if state is not None:
        save_st(state, f"{folder}/model.safetensors")
    if config:
        edit(f"{folder}/config.json", **config)
    return Path(folder)


def lora(model, *targets):
    tuned = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(r=2, lora_alpha=4, target_modules=list(targets), init_lora_weights=False)
    )
    return tuned.eval()


def save_adapter(tuned, folder, **options):
    tuned.save_pretrained(folder, **options)
    Path(folder, "README.md").unlink()
    path = f"{folder}/adapter_config.json"
    edit(path, base_model_name_or_path="source", target_modules=sorted(read_json(path)["target_modules"]))
