"""The files that llama.cpp loads beside a model, as its converters write them: LoRA adapters and vision projectors."""

import runpy
import shutil
from pathlib import Path
from unittest import mock

import peft
import torch
from safetensors.torch import load_file

from gguf_kit import DECODER, LLAMA_CPP, File, convert, save_byte_level, save_model
from kit import case, differs, edit_json, save_st, step, write_json

SIGLIP = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 16, "patch_size": 2}
QWEN = {"depth": 3, "num_heads": 2, "patch_size": 2}
IMAGES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


def projector(class_name, left, images=(), text=(), **settings):
    """`left` are the patterns of the language model's weights."""
    save_model(class_name, dtype=torch.float16, text_config=DECODER | dict(text), **settings)
    state = load_file("hf/model.safetensors")
    # The converter knows SigLIP only by the names that its published files have.
    save_st({it.replace("_tower.", "_tower.vision_model."): state[it] for it in state}, "hf/model.safetensors")
    write_json("hf/preprocessor_config.json", IMAGES | dict(images))
    convert("mmproj.gguf", "--mmproj", "--outtype", "f32")
    flags = " ".join(f"--allow-missing {pattern}" for pattern in left.split())
    yield step(f"compare hf mmproj.gguf {flags}", 0, "equivalent", counts={"extra": 0})
    yield step("compare hf mmproj.gguf", 1, "different", says=["--allow-missing"])
    file, (one, other) = File("mmproj.gguf"), (f"v.blk.0.attn_{it}.weight" for it in "qk")
    file.save("exchanged.gguf", tensors={one: file.tensors[other], other: file.tensors[one]})
    yield step(f"compare hf exchanged.gguf {flags}", 1, "different", entries={one: differs()})
    faults = {
        "mean": ("clip.vision.image_mean", [0.5] * 3),
        "heads": ("clip.vision.attention.head_count", 1),
        "type": ("clip.projector_type", "mlp"),
        "lost": ("clip.vision.attention.layer_norm_epsilon", None),
    }
    for name, (key, value) in faults.items():
        file.save(f"{name}.gguf", {key: value})
        yield step(f"compare hf {name}.gguf {flags}", 1, "different", says=[key])


@case
def gemma3():
    """The projector's norm has 1 added, and its pooling follows from the number of tokens for an image."""
    settings = {"vision_config": SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 16}
    yield from projector(
        "Gemma3ForConditionalGeneration", "*language_model.*", {"image_seq_length": 16}, {"head_dim": 8}, **settings
    )


@case
def idefics3():
    """SmolVLM's tower is SigLIP, and its connector shuffles pixels."""
    images = {"size": {"longest_edge": 32}}
    yield from projector(
        "Idefics3ForConditionalGeneration", "*text_model.* lm_head.*", images, vision_config=SIGLIP, pad_token_id=0
    )


@case
def qwen2_vl():
    """The two frames of the patch embedding are stored apart, and so are Q, K and V."""
    vision = QWEN | {"embed_dim": 8, "hidden_size": 24}
    yield from projector("Qwen2VLForConditionalGeneration", "model.* lm_head.*", vision_config=vision)


@case
def qwen2_5_vl():
    """Its layers attend within windows, but for those of a pattern."""
    vision = QWEN | {"hidden_size": 8, "intermediate_size": 12, "out_hidden_size": 24, "fullatt_block_indexes": [2]}
    yield from projector("Qwen2_5_VLForConditionalGeneration", "model.* lm_head.*", vision_config=vision)


@case
def lora():
    """B's rows are permuted as those of Q are, and alpha is the scale."""
    model = save_model("LlamaForCausalLM", dtype=torch.float32, **DECODER)
    save_byte_level()
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained("adapter")
    Path("adapter/README.md").unlink()
    with mock.patch("sys.argv", ["convert", "adapter", "--base", "hf", "--outfile", "lora.gguf", "--outtype", "f32"]):
        runpy.run_path(f"{LLAMA_CPP}/convert_lora_to_gguf.py", run_name="__main__")
    shutil.copytree("adapter", "bare")
    yield step("compare bare lora.gguf", [1, 2], says=["base model's config.json"])
    shutil.copy("hf/config.json", "adapter")
    shutil.rmtree("hf")
    yield step("compare adapter lora.gguf", 0, "equivalent", counts={"compared": 4})
    edit_json(shutil.copytree("adapter", "stronger") + "/adapter_config.json", lambda it: it.update(lora_alpha=8))
    yield step("compare stronger lora.gguf", 1, "different", says=["lora_alpha"])
