"""`convert`: the real libraries load its output, and a run that fails leaves nothing."""

import json
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from samples import CASES

IDS = torch.tensor([[1, 5, 9, 3]])


@pytest.fixture
def convert(binary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

    def run(line, exit=0, **how):
        done = subprocess.run([binary, "convert", "--json", *line.split()], capture_output=True, **how)
        assert done.returncode == exit, done.stdout.decode() + done.stderr.decode()
        return json.loads(done.stdout)

    return run


def llama(**more):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = tf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.5, **more)
    config.architectures = ["LlamaForCausalLM"]
    return tf.LlamaForCausalLM(config).eval()


def loaded(folder):
    model, info = tf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model


def save_pickled(model, state=None):
    model.config.save_pretrained("source")
    torch.save(state or model.state_dict(), "source/pytorch_model.bin")


def test_a_tie_is_dropped_where_the_loader_restores_it_and_shards_are_named_as_transformers_does(convert):
    model = llama(tie_word_embeddings=True)
    save_pickled(model)
    convert("source out --max-shard-size 1KB")
    assert torch.equal(loaded("out")(IDS).logits, model(IDS).logits)
    model.save_pretrained("theirs", max_shard_size="1KB")
    ours, theirs = (json.loads(Path(it, "model.safetensors.index.json").read_text()) for it in ("out", "theirs"))
    assert ours["weight_map"] == theirs["weight_map"]
    assert ours["metadata"]["total_size"] == theirs["metadata"]["total_size"]
    convert("source/pytorch_model.bin out.safetensors")
    model.load_state_dict(load_file("out.safetensors"))


def test_a_cast_is_pytorchs_and_the_config_follows(convert):
    model = llama()
    model.save_pretrained("source")
    assert convert("source out --dtype bf16")["verdict"] == "close"
    torch.testing.assert_close(loaded("out").state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["lm_head"]])
def test_a_merged_adapter_gives_pefts_logits_even_on_half_of_a_tie(convert, targets):
    llama(tie_word_embeddings=True).save_pretrained("source")
    adapted = peft.get_peft_model(
        loaded("source"), peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    )
    adapted.save_pretrained("adapter")
    convert("source out --adapter adapter")
    torch.testing.assert_close(loaded("out")(IDS).logits, adapted(IDS).logits, rtol=1e-4, atol=1e-4)


def test_a_rule_splits_by_the_sizes_of_the_config_and_never_by_a_guess(convert):
    model = llama()
    state = model.state_dict()
    for layer in (f"model.layers.{number}.self_attn" for number in range(2)):
        state[f"{layer}.qkv"] = torch.cat([state.pop(f"{layer}.{part}_proj.weight") for part in "qkv"])
    save_pickled(model, state)
    parts = json.dumps([f"*.{part}_proj.weight" for part in "qkv"])
    Path("rules.toml").write_text(f'[[rule]]\nsource = "*.qkv"\nexport = {parts}\n')
    convert("source out --rules rules.toml")
    assert torch.equal(loaded("out")(IDS).logits, model(IDS).logits)
    assert convert("source/pytorch_model.bin bare --rules rules.toml", 2)["findings"][0]["code"] == "bad-rule"


def test_a_pipeline_keeps_its_components(convert):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = diffusers.UNet2DModel(4, **blocks, layers_per_block=1, norm_num_groups=2, add_attention=False)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(7)).save_pretrained("source", safe_serialization=False)
    convert("source out --max-shard-size 4KB")
    pipeline = diffusers.DDPMPipeline.from_pretrained("out", use_safetensors=True)
    torch.testing.assert_close(pipeline.unet.state_dict(), unet.state_dict(), rtol=0, atol=0)
    assert pipeline.scheduler.config.num_train_timesteps == 7


def test_megatrons_ranks_become_a_transformers_model(convert):
    case = CASES / "model-parallel/megatron-llama"
    shutil.copy(case / "export/config.json", shutil.copytree(case / "sharded", "source"))
    convert("source out")
    assert torch.equal(loaded("out")(IDS).logits, loaded(case / "export")(IDS).logits)


def test_the_average_is_written_unless_another_key_is_given(convert):
    live, average = (torch.nn.Linear(3, 3).state_dict() for _ in range(2))
    torch.save({"model": {f"module.{name}": it for name, it in live.items()}, "ema": average, "step": 3}, "a.pt")
    for flags, name, expected in (("", "ema", average), ("--source-key model", "live", live)):
        convert(f"a.pt {name}.safetensors {flags}")
        torch.testing.assert_close(load_file(f"{name}.safetensors"), dict(expected), rtol=0, atol=0)


def test_its_receipt_verifies(convert, binary):
    llama().save_pretrained("source")
    convert("source out --receipt receipt.json")
    assert subprocess.run([binary, "verify", "receipt.json"]).returncode == 0
    Path("out/config.json").write_text(Path("out/config.json").read_text() + " ")
    assert subprocess.run([binary, "verify", "receipt.json"]).returncode == 1


def test_nothing_is_written_over_into_the_source_or_from_damage(convert):
    Path("source").mkdir()
    torch.save({"weight": torch.full((4, 4), 7e4)}, "source/a.pt")
    data = Path("source/a.pt").read_bytes()
    Path("flipped.pt").write_bytes(data.replace(torch.tensor(7e4).numpy().tobytes(), b"\0\0\0\0", 1))
    for line, exit in (
        ("source source", 2),
        ("source source/out", 2),
        ("flipped.pt out", 1),
        ("source out --dtype f16", 1),
    ):
        convert(line, exit)
        assert sorted(map(str, Path().rglob("*"))) == ["flipped.pt", "source", "source/a.pt"]


def test_a_full_disk_leaves_nothing(convert):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    save_file({"weight": torch.ones(4096)}, "a.safetensors")
    assert convert("a.safetensors out", 2, preexec_fn=limit_files)["findings"][0]["code"] == "output"
    assert list(Path().iterdir()) == [Path("a.safetensors")]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_output(binary, tmp_path, how):
    torch.save({"weight": torch.ones(1).expand(1 << 29)}, tmp_path / "a.pt")
    with subprocess.Popen([binary, "convert", "a.pt", "out.safetensors"], cwd=tmp_path) as process:
        while process.poll() is None and not list(tmp_path.glob(".*/out.safetensors")):
            time.sleep(0.005)
        process.send_signal(how)
    assert process.returncode == (-how if how == signal.SIGKILL else 2)
    assert [path.name for path in tmp_path.glob("[!.]*" if how == signal.SIGKILL else "*")] == ["a.pt"]
