"""What a loader needs of one folder: every tensor that its config calls for, in shapes and ranges that fit."""

import diffusers
import tokenizers
import torch
import transformers as tf
from safetensors.torch import load_file

from family_kit import SENTENCES, causal, edited, gives, lose
from kit import case, step
from loader_kit import edit, export, shaken, twin


def sound(model, folder="whole"):
    export(model, folder)
    assert gives(folder, model) == "same"
    return step(f"check {folder}", 0, "sound")


def broken(model, folder, culprit, outcome="broken"):
    assert gives(folder, model) == outcome
    return step(f"check {folder}", 1, "broken", says=[culprit])


def lacking(model, folder, pattern, culprit):
    edited("whole", folder, lose(pattern))
    return broken(model, folder, culprit)


def misconfigured(model, folder, culprit, outcome="broken", **config):
    twin("whole", folder, **config)
    return broken(model, folder, culprit, outcome)


@case
def lost_layer():
    """A layer that the config counts is absent, so the loader starts it at random, even if the source lacks it too."""
    model = causal("llama", num_hidden_layers=3)
    yield sound(model)
    yield lacking(model, "middle", r"layers\.1\.", r"layers\.1|layer 1")
    yield lacking(model, "last", r"layers\.2\.", r"layers\.2|layer 2|num_hidden_layers")
    torch.save(load_file("last/model.safetensors"), "last.pt")
    yield step("compare last.pt last", 1, "broken", says=[r"layers\.2|layer 2|num_hidden_layers"])


@case
def lost_final_norm():
    """The last norm is absent, which no comparison between layers can show."""
    model = causal("llama", num_hidden_layers=2)
    yield sound(model)
    yield lacking(model, "lost", r"^model\.norm\.", r"norm\.weight")


@case
def lost_projection():
    """One projection is absent from one layer, or the biases that Qwen2 always has from every layer."""
    model = causal("qwen2", num_hidden_layers=2)
    yield sound(model)
    yield lacking(model, "one", r"layers\.1\.mlp\.up_proj", "up_proj")
    yield lacking(model, "biases", r"\.bias$", "bias")


@case
def lost_expert():
    """One of four experts is absent, or one of an expert's three matrices."""
    model = causal("mixtral", num_local_experts=4)
    yield sound(model)
    yield lacking(model, "expert", r"experts\.3\.", "expert")
    yield lacking(model, "matrix", r"experts\.1\.w2", "expert")


@case
def layer_count():
    """The config counts more layers than the weights hold, or fewer, and the loader then drops the last."""
    model = causal("mistral", num_hidden_layers=2)
    yield sound(model)
    yield misconfigured(model, "more", "layer", num_hidden_layers=3)
    yield misconfigured(model, "fewer", "layer", "other", num_hidden_layers=1)


@case
def sizes_at_odds():
    """A size in the config contradicts the shapes. A head_dim that is not hidden_size over the heads is honest."""
    model = causal("llama", head_dim=6)
    yield sound(model)
    yield misconfigured(model, "vocab", "vocab_size|embed_tokens", vocab_size=40)
    yield misconfigured(model, "heads", "num_key_value_heads|[kv]_proj", num_key_value_heads=2)
    yield misconfigured(model, "mlp", "intermediate_size|(gate|up|down)_proj", intermediate_size=16)


@case
def untied_without_head():
    """Llama is untied unless its config says otherwise, so it needs a head. A tied model and a bare one do not."""
    model = causal("llama")
    yield sound(model)
    yield sound(model.model, "bare")
    yield sound(causal("llama", tie_word_embeddings=True), "tied")
    yield lacking(model, "stated", "lm_head", "head")
    twin("stated", "unstated", drop=["tie_word_embeddings"])
    yield broken(model, "unstated", "head")


@case
def infinite_weight():
    """One weight overflowed in float16, and every output is NaN."""
    model = causal("llama", num_hidden_layers=2).half()
    export(model, "whole")
    model.model.layers[0].mlp.down_proj.weight.data[2, 3] = torch.tensor(70000.0).half()
    export(model, "overflowed")
    logits = {name: type(model).from_pretrained(name)(**SENTENCES).logits for name in ("whole", "overflowed")}
    assert logits["whole"].isfinite().all() and logits["overflowed"].isnan().all()
    yield step("check whole", 0, "sound")
    yield step("check overflowed", 1, "broken", says=["down_proj"])


def tokenizer(size):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{n}": n for n in range(size)}, "t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", bos_token="t1", eos_token="t2")


def can_read(folder, text):
    ids = tf.AutoTokenizer.from_pretrained(folder).encode(text)
    try:
        tf.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids]))
    except IndexError:
        return False
    return True


@case
def more_tokens_than_rows():
    """A token was added and the embedding was not resized. Spare rows are honest."""
    model = causal("llama")
    for folder, size in (("spare", 28), ("exact", 31), ("over", 32)):
        words = tokenizer(size)
        words.add_tokens(["<turn>"])
        words.save_pretrained(export(model, folder))
        assert can_read(folder, "t5 <turn>") == (folder != "over")
    yield step("check spare", 0, "sound")
    yield step("check exact", 0, "sound")
    yield step("check over", 1, "broken", says=["token"])


@case
def special_id_out_of_range():
    """An end token that the model cannot emit never stops it, and a padding id past the last row stops the loader."""
    model = causal("llama")
    tokenizer(32).save_pretrained("whole")
    yield sound(model)
    edit(twin("whole", "endless", eos_token_id=32) / "generation_config.json", eos_token_id=32)
    endless = type(model).from_pretrained("endless")
    assert endless.generation_config.eos_token_id >= endless(**SENTENCES).logits.shape[-1]
    yield step("check endless", 1, "broken", says=["eos"])
    yield misconfigured(model, "padding", "pad", pad_token_id=32)


@case
def diffusers_lost_block():
    """A UNet lacks one of the blocks that its config calls for."""
    model = diffusers.UNet2DModel(
        sample_size=4,
        in_channels=1,
        out_channels=1,
        block_out_channels=(2, 2),
        layers_per_block=1,
        norm_num_groups=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        add_attention=False,
    )
    export(shaken(model), "whole")
    edited("whole", "lost", lose(r"^up_blocks\.1\."))
    for folder in ("whole", "lost"):
        _, info = type(model).from_pretrained(folder, output_loading_info=True, low_cpu_mem_usage=False)
        assert bool(info["missing_keys"]) == (folder == "lost")
    yield step("check whole", 0, "sound")
    yield step("check lost", 1, "broken", says=[r"up_blocks\.1"])
