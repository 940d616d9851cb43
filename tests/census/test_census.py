"""A seeded sample of the census."""

import json
import random
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import transformers
from census import LEFT, NotBuiltError, faults
from safetensors.torch import load_file, save_file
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


def unet(down, up, **more):
    sizes = {"block_out_channels": (32, 32), "layers_per_block": 1, "attention_head_dim": 8}
    if "mid_block_type" not in more:
        return diffusers.UNet2DModel(down_block_types=down, up_block_types=up, **sizes, **more)
    return diffusers.UNet2DConditionModel(
        down_block_types=down, up_block_types=up, cross_attention_dim=8, **sizes, **more
    )


def wav2vec2(**more):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(conv_dim=[4] * 7, **sizes, **more))


SIMPLE = (
    ("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
    ("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
)
#: A model whose config chooses modules by a word, and one of those modules' tensors.
CHOSEN = {
    "mid_block.resnets.0.conv1.weight": lambda: unet(
        ["DownBlock2D"] * 2, ["UpBlock2D"] * 2, mid_block_type="UNetMidBlock2D"
    ),
    "down_blocks.1.attentions.0.add_k_proj.weight": lambda: unet(
        *SIMPLE, mid_block_type="UNetMidBlock2DSimpleCrossAttn"
    ),
    "down_blocks.0.skip_conv.weight": lambda: unet(["SkipDownBlock2D"] * 2, ["SkipUpBlock2D"] * 2),
    "feature_extractor.conv_layers.3.layer_norm.weight": lambda: wav2vec2(feat_extract_norm="layer"),
}


def lose(folder, lost):
    (path,) = folder.glob("*.safetensors")
    state = {name: it.clone() for name, it in load_file(path).items() if not name.startswith(lost)}
    save_file(state, path, {"format": "pt"})


def checked(binary, folder):
    done = subprocess.run([binary, "check", folder, "--json"], capture_output=True)
    return done.returncode, {it["code"] for it in json.loads(done.stdout)["findings"] if it["severity"] == "error"}


@pytest.mark.parametrize("lost", CHOSEN)
def test_modules_that_a_word_chooses_are_needed(binary, tmp_path, lost):
    CHOSEN[lost]().save_pretrained(tmp_path)
    assert checked(binary, tmp_path) == (0, set())
    lose(tmp_path, lost)
    assert checked(binary, tmp_path) == (1, {"not-loaded"})


def test_a_misfit_under_an_unknown_word_gives_no_verdict(binary, tmp_path):
    wav2vec2().save_pretrained(tmp_path)
    lose(tmp_path, "feature_extractor.conv_layers.0.conv.weight")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"feat_extract_norm": "of-a-later-release"}))
    assert checked(binary, tmp_path) == (2, {"not-loaded"})


@pytest.mark.parametrize("more", [{}, {"mid_block_type": "UNetMidBlock2DCrossAttn"}])
@pytest.mark.parametrize("lost", ["up_blocks.1.", "up_blocks.0.resnets.1."])
def test_unusual_blocks_do_not_loosen_what_the_usual_ones_need(binary, tmp_path, more, lost):
    unet(["DownBlock2D"] * 2, ["UpBlock2D"] * 2, **more).save_pretrained(tmp_path)
    lose(tmp_path, lost)
    assert checked(binary, tmp_path) == (1, {"not-loaded"})
