"""Tiny models of real architectures, as both of PyTorch's exporters and two optimisers write them."""

import copy
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxslim
import torch
import transformers as tf
from tiny import class_of, shrunk

TEXT = [
    "albert",
    "bert",
    "bloom",
    "convbert",
    "deberta-v2",
    "distilbert",
    "electra",
    "falcon",
    "gemma",
    "gemma2",
    "gpt2",
    "gpt_neo",
    "gpt_neox",
    "gptj",
    "llama",
    "mistral",
    "modernbert",
    "mpnet",
    "olmo2",
    "opt",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "roberta",
    "roformer",
]
SEQUENCE_TO_SEQUENCE = ["bart", "marian", "t5"]
PATCHES = {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
IMAGES = {
    "beit": PATCHES | {"use_relative_position_bias": True},
    "convnext": STAGES | {"num_stages": 2},
    "convnextv2": STAGES | {"num_stages": 2},
    "deit": PATCHES,
    "dinov2": PATCHES | {"mlp_ratio": 2},
    "mobilenet_v1": {"depth_multiplier": 0.03},
    "poolformer": STAGES | {"num_encoder_blocks": 2},
    "regnet": STAGES | {"embedding_size": 8, "groups_width": 4},
    "resnet": STAGES | {"embedding_size": 8},
    "segformer": STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    "vit": PATCHES,
}
WAVES = {"conv_dim": [8, 8], "conv_kernel": [4, 3], "conv_stride": [2, 2], "num_conv_pos_embeddings": 4}
SOUNDS = dict.fromkeys(["hubert", "wav2vec2"], WAVES | {"num_conv_pos_embedding_groups": 2})
MODEL_TYPES = [*TEXT, *SEQUENCE_TO_SEQUENCE, *IMAGES, *SOUNDS]
LEVEL = onnxruntime.GraphOptimizationLevel


def built(model_type):
    """No two parameters alike, and none at its starting value."""
    config_class = tf.CONFIG_MAPPING[model_type]
    arguments = {} if model_type in IMAGES and "depths" in IMAGES[model_type] else shrunk(config_class())
    arguments |= (IMAGES | SOUNDS).get(model_type, {})
    arguments |= {"gptj": {"rotary_dim": 4}, "gpt_neo": {"attention_types": [[["global", "local"], 1]]}}.get(
        model_type, {}
    )
    config = config_class(**arguments)
    config.use_cache, config._attn_implementation = False, "eager"
    is_encoder = hasattr(config, "is_decoder") or model_type == "distilbert"
    masked = tf.MODEL_FOR_MASKED_LM_MAPPING.get(config_class, None) if model_type in TEXT and is_encoder else None
    whole = tf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[config_class] if model_type in SEQUENCE_TO_SEQUENCE else None
    model = (whole or masked or class_of(model_type))(config)
    for name, tensor in model.state_dict().items():
        # What is not saved, such as Marian's sines, must stay what the loader computes.
        if tensor.is_floating_point() and name not in (model._keys_to_ignore_on_save or ()):
            tensor += 0.2 * torch.rand_like(tensor) if name.endswith("running_var") else 0.2 * torch.randn_like(tensor)
    return model.eval()


def inputs_of(model_type):
    if model_type in IMAGES:
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    if model_type in SOUNDS:
        return {"input_values": torch.randn(2, 64)}
    text = {"input_ids": torch.randint(2, 96, (2, 6)), "attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}
    return text | ({"decoder_input_ids": torch.randint(2, 96, (2, 5))} if model_type in SEQUENCE_TO_SEQUENCE else {})


def by_dynamo(model, inputs, path):
    """At the exporter's defaults, which fix every size."""
    torch.onnx.export(model, (), path, kwargs=inputs, external_data=False, verbose=False)


def by_tracing(model, inputs, path):
    """With free sizes, as optimum exports."""
    model, forward = copy.deepcopy(model), type(model).forward
    model.forward = lambda *values: forward(model, **dict(zip(inputs, values, strict=True)))[0]
    axes = {name: {0: "batch"} | ({1: f"{name}_length"} if it.ndim == 2 else {}) for name, it in inputs.items()}
    options = {"input_names": list(inputs), "dynamic_axes": axes, "opset_version": 18}
    torch.onnx.export(model, tuple(inputs.values()), path, dynamo=False, **options)


def session(path, level=LEVEL.ORT_DISABLE_ALL, saved=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(saved)
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(path, options)


OPTIMISERS = {
    "slim": lambda path, new: onnx.save(onnxslim.slim(onnx.load(path)), new),
    "basic": lambda path, new: session(path, LEVEL.ORT_ENABLE_BASIC, new),
    "extended": lambda path, new: session(path, LEVEL.ORT_ENABLE_EXTENDED, new),
}


def write(model_type, folder: Path):
    """Saves the source and its exports, unless that was done. Returns why each file that is left out is."""
    record = folder / "left-out.json"
    if record.exists():
        return json.loads(record.read_text())
    torch.manual_seed(0)
    model, inputs, left_out = built(model_type), inputs_of(model_type), {}
    model.save_pretrained(folder / "source")
    with torch.no_grad():
        expected = model(**inputs)[0].numpy()

    def keep_if_right(path, make, *arguments):
        try:
            with warnings.catch_warnings(action="ignore"):
                make(*arguments, path)
            running = session(path)
            found = running.run(None, {it.name: inputs[it.name].numpy() for it in running.get_inputs()})[0]
            np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
        except Exception as error:  # noqa: BLE001 (an exporter may raise anything)
            left_out[path.name] = str(error).strip()[:200]
            path.unlink(missing_ok=True)
        return path.exists()

    for name, exporter in {"dynamo": by_dynamo, "traced": by_tracing}.items():
        if keep_if_right(plain := folder / f"{name}.onnx", exporter, model, inputs):
            for suffix, optimiser in OPTIMISERS.items():
                keep_if_right(folder / f"{name}-{suffix}.onnx", optimiser, plain)
    record.write_text(json.dumps(left_out))
    return left_out
