"""A seeded sample of the census."""

import random
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
from census import LEFT, NotBuiltError, faults
from safetensors.torch import save_file
from tiny import model_types

#: Between them these have every kind of conversion, an alias, and a tie that is off by default.
ALWAYS = ["exaone", "kimi_k25", "llava", "mixtral", "qwen2", "qwen2_vl", "t5", "vit"]


@pytest.mark.parametrize("model_type", ALWAYS)
def test_the_verdicts_on_a_type_are_right(binary, model_type, tmp_path):
    assert list(faults(binary, model_type, tmp_path)) == []


def test_the_verdicts_on_a_sample_of_types_are_right(binary, tmp_path_factory):
    found = {}
    for model_type in random.Random(0).sample([name for name in model_types() if name not in LEFT], 40):
        try:
            found[model_type] = list(faults(binary, model_type, tmp_path_factory.mktemp("type")))
        except NotBuiltError:
            continue
    assert len(found) >= 20
    assert [fault for some in found.values() for fault in some] == []


def test_a_sample_of_onnx_exports_passes_and_fails_rightly(binary, tmp_path):
    script = Path(__file__).with_name("onnx_census.py")
    command = [sys.executable, script, binary, tmp_path, "bert", "marian", "opt", "--changes", "1", "--least", "0.8"]
    assert subprocess.run(command).returncode == 0


@pytest.mark.parametrize("more", [{}, {"qk_norm": "rms_norm"}, {"qk_norm": "rms_norm", "dual_attention_layers": [1]}])
def test_each_release_of_sd3_is_sound_until_it_loses_a_tensor(binary, tmp_path, more):
    sizes = {"attention_head_dim": 4, "num_attention_heads": 2, "caption_projection_dim": 8, "joint_attention_dim": 8}
    model = diffusers.SD3Transformer2DModel(8, num_layers=3, pos_embed_max_size=8, **sizes, **more)
    model.save_pretrained(tmp_path)
    assert subprocess.run([binary, "check", tmp_path]).returncode == 0
    state = {name: it for name, it in model.state_dict().items() if name != "transformer_blocks.1.attn.to_q.weight"}
    save_file(state, tmp_path / "diffusion_pytorch_model.safetensors")
    assert subprocess.run([binary, "check", tmp_path]).returncode == 1
