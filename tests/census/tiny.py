"""A tiny model of any type of transformers, made by shrinking its default config."""

import re

import torch
import transformers as tf
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 3_000_000
#: The first of these that knows a type gives its class.
AUTOS = [
    "ForImageTextToText",
    "ForCausalLM",
    "ForSeq2SeqLM",
    "ForSpeechSeq2Seq",
    "ForMaskedLM",
    "ForImageClassification",
    "ForCTC",
    "",
]
#: The first pattern that matches a key gives its size.
SIZES = {
    r"vocab|codebook_size": 96,
    r"(token|pad|bos|eos)_(id|index)$": 1,
    r"per_tok|top_?k|n_group|shared_experts": 1,
    r"kv_shared|hidden_layers_override": 0,
    r"experts$": 3,
    r"(layers?|depth|blocks)$": 2,
    r"heads?$": 2,
    r"head_dim|head_size|d_kv|lora_rank|kv_channels": 8,
    r"intermediate|ffn|d_ff|d_inner|mlp_dim|feedforward": 24,
    r"hidden|d_model|n_embd|dim$|embedding_size|width|emb_size": 16,
    r"position|n_ctx|seq_len": 64,
}


def shrunk(config, sizes=None):
    """The arguments for a smaller config. What is left out is worked out again. `sizes` go before the usual ones."""
    arguments, patterns = {}, [*(sizes or {}).items(), *SIZES.items()]
    for key, value in vars(config).items():
        size = next((size for pattern, size in patterns if re.search(pattern, key)), None)
        if isinstance(value, tf.PreTrainedConfig):
            arguments[key] = shrunk(value, sizes) | {"model_type": value.model_type}
        elif type(value) is int and size is not None:
            arguments[key] = min(value, size)
        elif isinstance(value, list | tuple) and value and type(value[0]) is int and size is not None:
            arguments[key] = [min(it, size) for it in value]
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None):
            layers = next(size for pattern, size in patterns if re.search(pattern, "num_hidden_layers"))
            arguments[key] = [*value[: layers - 1], value[-1]]
    return arguments


def class_of(model_type):
    for auto in AUTOS:
        if name := getattr(modeling_auto, f"AutoModel{auto}")._model_mapping._model_mapping.get(model_type):
            return getattr(tf, name if isinstance(name, str) else name[0])
    raise LookupError("no Auto class builds it")


def model_types():
    known = (getattr(modeling_auto, f"AutoModel{auto}")._model_mapping._model_mapping for auto in AUTOS)
    return sorted({name for names in known for name in names})


def tiny(model_type):
    """Raises where the type cannot be built, or stays large."""
    cls = class_of(model_type)
    config_class = tf.CONFIG_MAPPING[model_type]
    arguments = shrunk(config_class())
    with torch.device("meta"):
        if (count := sum(it.numel() for it in cls(config_class(**arguments)).state_dict().values())) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    model = cls(config_class(**arguments))
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.normal_()
    return model.eval()
