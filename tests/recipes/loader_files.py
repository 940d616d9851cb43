"""Which files of a folder its loader reads."""

import shutil
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers as tf
from safetensors.torch import load_file

from kit import FAILS, case, passes, read_json, save_st, step, weights, write_json
from loader_kit import decoder, edit, export, loads, lora, save_adapter, shaken, twin


@case
def stale_single_file_beside_shards():
    """New shards were saved beside an old model.safetensors, which transformers reads first."""
    model = decoder()
    torch.save(model.state_dict(), "a.pt")
    model.save_pretrained("agree", max_shard_size="3KB")
    twin("agree", "stale", decoder().state_dict())
    save_st(model.state_dict(), "agree/model.safetensors")
    assert (loads("agree", model), loads("stale", model)) == ("same", "other")
    yield passes("compare a.pt agree")
    yield step("check agree", 0, "sound")
    yield step("compare a.pt stale", 1, "broken", says=[r"model\.safetensors"], codes=["stale-weights"])
    yield step("check stale", 1, "broken", codes=["stale-weights"])


@case
def leftover_index_without_shards():
    """An index whose shards are gone stands beside the single file: transformers never opens it."""
    model = decoder()
    model.save_pretrained("source", max_shard_size="3KB")
    shutil.copy("source/model.safetensors.index.json", export(model, "single"))
    twin("single", "other", decoder().state_dict())
    assert (loads("single", model), loads("other", model)) == ("same", "other")
    yield passes("compare source single", says=["index"])
    yield step("compare source other", 1, FAILS, codes=["unrelated"])


@case
def config_names_the_weights_file():
    """`transformers_weights` sends the loader past a faithful model.safetensors."""
    model = decoder()
    export(model, "source")
    named = twin("source", "named", transformers_weights="final.safetensors")
    (named / "model.safetensors").rename(named / "final.safetensors")
    twin("source", "elsewhere", transformers_weights="final.safetensors")
    save_st(decoder().state_dict(), "elsewhere/final.safetensors")
    assert (loads("named", model), loads("elsewhere", model)) == ("same", "other")
    yield passes("compare source named")
    yield step("compare source elsewhere", 1, FAILS, codes=["unrelated", "stale-weights"])


@case
def config_names_an_absent_file():
    """`transformers_weights` names a file that was not copied, so nothing loads."""
    model = decoder()
    torch.save(model.state_dict(), "a.pt")
    export(model, "present", transformers_weights="model.safetensors")
    export(model, "absent", transformers_weights="final.safetensors")
    assert (loads("present", model), loads("absent", model)) == ("same", "broken")
    yield passes("compare a.pt present")
    yield step("compare a.pt absent", 1, "broken", says=[r"final\.safetensors"], codes=["lost-shard"])
    yield step("check absent", 1, "broken", codes=["lost-shard"])


@case
def adapter_left_beside_a_merge():
    """The adapter stayed in the merged folder, so the loader applies it twice; in a subfolder it is harmless."""
    model = decoder()
    export(model, "source")
    tuned = lora(model, "q_proj", "v_proj")
    save_adapter(tuned, "adapter")
    merged = tuned.merge_and_unload()
    shutil.copytree("adapter", export(merged, "tidy") / "adapter")
    shutil.copytree("adapter", export(merged, "twice"), dirs_exist_ok=True)
    assert (loads("tidy", merged), loads("twice", merged)) == ("same", "other")
    yield step("compare source tidy --adapter adapter", 0, "equivalent")
    yield step("compare source twice --adapter adapter", 1, FAILS, says=["adapter|lora"])


@case
def adapter_beside_the_weights_changed():
    """Both folders hold a base and an adapter, and only the adapter's values differ."""
    model = decoder()
    export(model, "source")
    twin("source", "other")
    save_adapter(lora(model, "q_proj"), "source")
    save_adapter(lora(model, "q_proj"), "other")
    twin("source", "copy")
    adapted = tf.AutoModelForCausalLM.from_pretrained("source").eval()
    assert (loads("copy", adapted), loads("other", adapted)) == ("same", "other")
    yield passes("compare source copy")
    yield step("compare source other", 1, "different", says=["adapter|lora"])


@case
def value_head_file_on_one_side():
    """A reward model keeps its head in a file of its own, which one folder lacks."""
    export(decoder(), "plain")
    twin("plain", "source")
    save_st(
        {"v_head.summary.weight": torch.randn(1, 8), "v_head.summary.bias": torch.randn(1)},
        "source/value_head.safetensors",
    )
    twin("source", "copy")
    yield passes("compare source copy")
    yield step("compare source plain", 1, "different", says=["value_head|v_head"])
    yield step("compare plain source", 1, "different", says=["value_head|v_head"])


@case
def second_file_with_no_known_loader():
    """With no known loader, a vocoder beside model.safetensors is part of the model."""
    save_st(weights(), "source/model.safetensors")
    save_st({"up.weight": torch.randn(4, 4), "up.bias": torch.randn(4)}, "source/vocoder.safetensors")
    write_json("source/config.json", {"sample_rate": 24000, "width": 8})
    twin("source", "copy")
    save_st(
        {"up.weight": torch.randn(4, 4), "up.bias": torch.randn(4)}, twin("source", "changed") / "vocoder.safetensors"
    )
    (twin("source", "lost") / "vocoder.safetensors").unlink()
    yield step("compare source copy", 0, "identical")
    yield step("compare source changed", 1, "different", says=[r"vocoder|up\.weight"])
    yield step("compare source lost", 1, "different", says=[r"vocoder|up\.weight"])


@case
def shards_lost_their_index():
    """Every shard is there, but transformers cannot find them without the index."""
    model = decoder()
    torch.save(model.state_dict(), "a.pt")
    model.save_pretrained("whole", max_shard_size="3KB")
    (twin("whole", "no-index") / "model.safetensors.index.json").unlink()
    assert (loads("whole", model), loads("no-index", model)) == ("same", "broken")
    yield passes("compare a.pt whole")
    yield step("compare a.pt no-index", 1, "broken", says=["index"], codes=["not-loaded"])
    yield step("check no-index", 1, "broken", says=["index"], codes=["not-loaded"])


@case
def both_sides_are_one_path():
    """A model compared with itself proves nothing, however the path is spelled."""
    export(decoder(), "source")
    twin("source", "copy")
    yield step("compare source copy", 0, "identical")
    for other in ("source", "./source/", "copy/../source"):
        yield step(f"compare source {other}", 2, "error", codes=["compared-with-itself"])


@case
def folder_resolves_to_the_source_file():
    """The conversion wrote nothing, so the export folder's weights are the source file itself."""
    model = decoder()
    for folder in ("converted", "untouched"):
        torch.save(model.state_dict(), export(model, folder) / "pytorch_model.bin")
    Path("untouched/model.safetensors").unlink()
    assert loads("converted", model) == loads("untouched", model) == "same"
    yield passes("compare converted/pytorch_model.bin converted")
    yield step("compare untouched/pytorch_model.bin untouched", 2, "error", codes=["compared-with-itself"])


@case
def placeholders_on_both_sides():
    """A faithful copy of ZeRO-3's empty weights is still a model that cannot load."""
    model = decoder()
    state = model.state_dict()
    hollow = state | {name: torch.empty(0) for name in state if "mlp" in name}
    for name, each in {"whole": state, "hollow": hollow}.items():
        torch.save(each, f"{name}.pt")
        export(model, name, each)
    assert (loads("whole", model), loads("hollow", model)) == ("same", "broken")
    yield passes("compare whole.pt whole")
    yield step("check hollow", 1, "broken", codes=["placeholder"])
    yield step("compare hollow.pt hollow", 1, "broken", says=["mlp"], codes=["placeholder"])


@case
def config_cut_short():
    """The export's config.json does not parse, and the source has no settings to compare it with."""
    model = decoder()
    torch.save(model.state_dict(), "a.pt")
    export(model, "whole")
    path = twin("whole", "cut") / "config.json"
    path.write_bytes(path.read_bytes()[:200])
    assert (loads("whole", model), loads("cut", model)) == ("same", "broken")
    yield passes("compare a.pt whole")
    yield step("check cut", 1, "broken", codes=["bad-json"])
    yield step("compare a.pt cut", 1, "broken", says=[r"config\.json"], codes=["bad-json"])


@case
def index_lists_the_dropped_head():
    """An older index still lists the tied head that its shards dropped; with the tie off, the head is lost."""
    model = decoder(tie_word_embeddings=True)
    torch.save(model.state_dict(), "a.pt")
    model.save_pretrained("tied", max_shard_size="3KB")
    path = "tied/model.safetensors.index.json"
    places = read_json(path)["weight_map"]
    edit(path, weight_map=places | {"lm_head.weight": places["model.embed_tokens.weight"]})
    twin("tied", "untied", tie_word_embeddings=False)
    assert (loads("tied", model), loads("untied", model)) == ("same", "broken")
    yield step("compare a.pt tied", 0, "equivalent")
    yield step("check tied", 0, "sound")
    yield step("compare a.pt untied", 1, "broken", says=["lm_head"], codes=["stale-index"])


def reshard(folder, names):
    """Spread model.safetensors over files of any names, and list them in the index."""
    single = Path(folder, "model.safetensors")
    state = {name: value.clone() for name, value in load_file(single).items()}
    single.unlink()
    places = {name: names[i % len(names)] for i, name in enumerate(state)}
    for file in names:
        save_st({name: state[name] for name in state if places[name] == file}, f"{folder}/{file}")
    write_json(
        f"{folder}/model.safetensors.index.json",
        {"metadata": {"total_size": sum(value.nbytes for value in state.values())}, "weight_map": places},
    )


@case
def shards_named_with_an_underscore():
    """BLOOM's shard names are as good as any that the index lists."""
    model = shaken(tf.BloomForCausalLM(tf.BloomConfig(vocab_size=16, hidden_size=4, n_layer=2, n_head=2)))
    export(model, "source")
    reshard(twin("source", "sharded"), ["model_00001-of-00002.safetensors", "model_00002-of-00002.safetensors"])
    (twin("sharded", "lost") / "model_00002-of-00002.safetensors").unlink()
    assert (loads("sharded", model), loads("lost", model)) == ("same", "broken")
    yield step("compare source sharded --strict", 0, "identical", never_says=["not read.*model_0000"])
    yield step("check sharded --strict", 0, "sound", never_says=["not read.*model_0000"])
    yield step("compare source lost", 1, "broken", says=["model_00002"], codes=["lost-shard"])


@case
def index_names_the_single_file():
    """mlx-lm writes an index even for one model.safetensors: that is one copy, and not a stale one."""
    model = decoder()
    export(model, "source")
    reshard(twin("source", "indexed"), ["model.safetensors"])
    twin("indexed", "other", decoder().state_dict())
    assert (loads("indexed", model), loads("other", model)) == ("same", "other")
    yield step("compare source indexed --strict", 0, "identical", never_says=["stale"])
    yield step("check indexed --strict", 0, "sound", never_says=["stale"])
    yield step("compare source other", 1, "different", never_says=["stale"], codes=["unrelated"])


def unet():
    return shaken(
        diffusers.UNet2DModel(
            sample_size=4,
            in_channels=1,
            out_channels=1,
            block_out_channels=(2,),
            layers_per_block=1,
            norm_num_groups=1,
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
            add_attention=False,
        )
    )


def draws(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np").images


@case
def spare_folder_in_a_pipeline():
    """diffusers reads only the folders that model_index.json names, so a spare one may be left out or added."""
    diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler(clip_sample=False)).save_pretrained("lean")
    unet().save_pretrained(twin("lean", "spare") / "unet_old")
    unet().save_pretrained(twin("lean", "other") / "unet")
    assert np.array_equal(draws("lean"), draws("spare")) and not np.array_equal(draws("lean"), draws("other"))
    yield passes("compare spare lean")
    yield passes("compare lean spare")
    yield step("compare spare other", 1, "different", codes=["unrelated"])


@case
def adapter_of_another_model():
    """transformers applies an adapter that lies beside the weights, so it must fit them."""
    model = decoder()
    adapters = {
        "own": model,
        "shallower": decoder(num_hidden_layers=1),
        "deeper": decoder(num_hidden_layers=3),
        "wider": decoder(hidden_size=12),
        "weightless": model,
    }
    for folder, base in adapters.items():
        save_adapter(lora(base, "q_proj"), export(model, folder))
    Path("weightless/adapter_model.safetensors").unlink()
    assert loads("own", model) == "other"
    yield step("check own", 0, "sound")
    for folder, why in {"shallower": "no factors", "wider": "shape", "weightless": "no adapter_model"}.items():
        assert loads(folder, model) == "broken"
        yield step(f"check {folder}", 1, "broken", codes=["not-loaded"], says=[why])
    # The loader drops the factors of the third layer.
    yield step("check deeper", 1, "broken", codes=["not-loaded"], says=["no such module"])
