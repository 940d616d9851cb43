"""Holds the tables of diffusers to full-sized models, written as sparse files that hold only their headers.

python tests/census/diffusers_census.py target/release/samemodel [CLASS...]
"""

import json
import logging
import math
import random
import struct
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import diffusers
import torch

PLAIN, ATTENDS = "", "CrossAttn"


def blocks(*kinds):
    return {
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
    }


def coder(*channels, **more):
    kinds = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    return (
        {key: it * len(channels) for key, it in kinds.items()}
        | {"block_out_channels": channels, "layers_per_block": 2}
        | more
    )


SD2 = {"attention_head_dim": [5, 10, 20, 20], "cross_attention_dim": 1024, "use_linear_projection": True}
XL = blocks(PLAIN, ATTENDS, ATTENDS) | {
    "block_out_channels": [320, 640, 1280],
    "attention_head_dim": [5, 10, 20],
    "transformer_layers_per_block": [1, 2, 10],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
REFINER = XL | blocks(PLAIN, ATTENDS, ATTENDS, PLAIN) | {"block_out_channels": [384, 768, 1536, 1536]}
REFINER |= {"attention_head_dim": [6, 12, 24, 24], "transformer_layers_per_block": 4, "cross_attention_dim": 1280}
DISTILLED = XL | {"mid_block_type": "UNetMidBlock2D", "transformer_layers_per_block": [[1], [2, 2], [4, 4]]}
DISTILLED["reverse_transformer_layers_per_block"] = [[4, 4, 10], [2, 1, 1], 1]
UPSCALER = blocks(PLAIN, ATTENDS, ATTENDS, ATTENDS) | SD2 | {"attention_head_dim": 8, "num_class_embeds": 1000}
UPSCALER |= {
    "block_out_channels": [256, 512, 512, 1024],
    "only_cross_attention": [True, True, True, False],
    "in_channels": 7,
}
FLOYD = blocks("Resnet", "SimpleCrossAttn", "SimpleCrossAttn") | {
    "block_out_channels": [192, 384, 576],
    "layers_per_block": 3,
}
FLOYD |= {"down_block_types": ["ResnetDownsampleBlock2D", *FLOYD["down_block_types"][1:]], "attention_head_dim": 64}
FLOYD |= {"up_block_types": [*FLOYD["up_block_types"][:2], "ResnetUpsampleBlock2D"], "encoder_hid_dim": 4096}
FLOYD |= {"mid_block_type": "UNetMidBlock2DSimpleCrossAttn", "addition_embed_type": "text", "cross_attention_dim": 768}
FLOYD |= {"resnet_time_scale_shift": "scale_shift", "cross_attention_norm": "group_norm"}
#: Besides its default config, each class is built with these changes, which follow the shapes of popular models.
VARIANTS = {
    "UNet2DConditionModel": [
        {"cross_attention_dim": 768},
        {"cross_attention_dim": 768, "in_channels": 9, "time_cond_proj_dim": 256},
        SD2,
        SD2 | {"class_embed_type": "projection", "projection_class_embeddings_input_dim": 2048},
        XL,
        REFINER,
        DISTILLED,
        UPSCALER,
        FLOYD,
    ],
    "ControlNetModel": [
        {"cross_attention_dim": 768},
        SD2,
        {key: it for key, it in XL.items() if key != "up_block_types"},
    ],
    "UNet2DModel": [
        blocks(PLAIN, "Attn", PLAIN, PLAIN) | {"block_out_channels": [128, 256, 256, 256], "attention_head_dim": None},
        blocks(*[PLAIN] * 4, "Attn", PLAIN) | {"block_out_channels": [128, 128, 256, 256, 512, 512]},
        blocks("Skip", "AttnSkip", "Skip") | {"block_out_channels": [128, 256, 256], "time_embedding_type": "fourier"},
    ],
    "AutoencoderKL": [
        coder(128, 256, 512, 512),
        coder(128, 256, 512, 512, latent_channels=16, use_quant_conv=False, use_post_quant_conv=False),
        coder(128, 256, 512, mid_block_add_attention=False),
    ],
    "VQModel": [coder(128, 256, 512, num_vq_embeddings=8192), coder(128, 256, 256, 512, norm_type="spatial")],
    "AutoencoderKLTemporalDecoder": [
        {key: it for key, it in coder(128, 256, 512, 512).items() if key != "up_block_types"}
    ],
    "AutoencoderKLWan": [
        {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "in_channels": 12}
    ],
    "FluxTransformer2DModel": [{"guidance_embeds": True}, {"in_channels": 384, "out_channels": 64, "num_layers": 8}],
    "SD3Transformer2DModel": [
        {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 192},
        {"num_layers": 24, "qk_norm": "rms_norm", "dual_attention_layers": list(range(13))},
    ],
    "PixArtTransformer2DModel": [{"caption_channels": 4096, "sample_size": 64}],
    "WanTransformer3DModel": [{"num_layers": 3, "image_dim": 1280, "added_kv_proj_dim": 5120, "in_channels": 36}],
    "CogVideoXTransformer3DModel": [
        {"num_attention_heads": 48, "use_rotary_positional_embeddings": True, "patch_size_t": 2}
    ],
}


def classes():
    found = {name: getattr(diffusers.models, name) for name in dir(diffusers.models) if name[0].isupper()}
    return [name for name, cls in found.items() if isinstance(cls, type) and issubclass(cls, diffusers.ConfigMixin)]


def write(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        file.truncate(file.tell() + end)


def objections(binary, work, shapes):
    """What the loader's checks say. Against a source whose one tensor is ignored, no value of the folder is read."""
    write(work / "model/diffusion_pytorch_model.safetensors", shapes)
    write(work / "unlike.safetensors", {"unlike": [1, 7919]})
    command = [binary, "compare", work / "unlike.safetensors", work / "model", "--ignore", "unlike", "--json"]
    findings = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)["findings"]
    return [it for it in findings if it["code"] in ("not-loaded", "wrong-shape", "no-room", "not-read", "not-checked")]


def outcomes(binary, name, work):
    for changes in [{}, *VARIANTS.get(name, ())]:
        try:
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                model = getattr(diffusers.models, name)(**changes)
        except Exception:
            if changes:
                raise
            yield "not built", ""
            continue
        model.save_config(work / "model")
        shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
        found = objections(binary, work, shapes)
        if alarms := [it["message"][:250] for it in found if it["code"] != "not-checked"]:
            yield "false alarm", f"{name} {changes}: {alarms[:3]}"
            continue
        del shapes[lost := random.Random(name).choice(sorted(shapes))]
        is_caught = any(it["code"] == "not-loaded" for it in objections(binary, work, shapes))
        yield (
            ("right", "")
            if is_caught
            else ("said to be unchecked", "")
            if found
            else ("missed", f"{name} {changes}: {lost}")
        )


def main(binary, *names):
    logging.disable(logging.CRITICAL)
    counts = Counter()
    for name in names or classes():
        with tempfile.TemporaryDirectory() as work:
            for outcome, detail in outcomes(binary, name, Path(work)):
                counts[outcome] += 1
                if detail:
                    print(f"{outcome}: {detail.replace(work, '')}", flush=True)
    print(dict(counts))
    return counts["false alarm"] + counts["missed"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
