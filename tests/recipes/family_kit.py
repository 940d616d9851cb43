"""What the recipes about model families share: models with oblong weights, and edits to a saved folder."""

import re
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file

from kit import FAILS, differs, save_st, step
from loader_kit import decoder, loads, shaken, twin

TEXT = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 4,
    "patch_size": 2,
}
# Long enough to reach every expert.
SENTENCES = {"input_ids": torch.arange(3, 27).view(2, 12)}
PIXELS = {"pixel_values": torch.linspace(-1, 1, 48).view(1, 3, 4, 4)}
PICTURE = {"input_ids": torch.tensor([[3, 31, 31, 31, 31, 4, 5, 6]])} | PIXELS


def causal(kind, **more):
    return decoder(kind, **TEXT | more)


def llava():
    config = tf.LlavaConfig(
        text_config=tf.LlamaConfig(**TEXT),
        vision_config=tf.CLIPVisionConfig(**VISION),
        image_token_index=31,
        image_seq_length=4,
        vision_feature_layer=-1,
    )
    return shaken(tf.LlavaForConditionalGeneration(config))


def gives(folder, model, inputs=SENTENCES, auto=None):
    """`loads` with the model's own class, allowing for sums in another order."""
    return loads(folder, model, auto or type(model), inputs, atol=1e-5)


def edited(source, folder, change):
    """A copy of a folder, with `change` applied to the tensors of its one weights file."""
    (path,) = Path(twin(source, folder)).glob("*.safetensors")
    save_st(change(load_file(path)), path)


def lose(pattern):
    def change(state):
        kept = {name: value for name, value in state.items() if not re.search(pattern, name)}
        assert len(kept) < len(state), list(state)
        return kept

    return change


def exchange(one, other):
    def change(state):
        assert any(one in name for name in state) and any(other in name for name in state), list(state)
        return {name.replace(one, other) if one in name else name.replace(other, one): v for name, v in state.items()}

    return change


def renamed(state, *substitutions):
    for old, new in substitutions:
        state = {re.sub(old, new, name): value for name, value in state.items()}
    return state


def only_honest_rules_pass(source, honest, faulty, culprit):
    """The rules proposed for the honest export prove it, and no proposal excuses the faulty one."""
    yield step(f"compare {source} {faulty} --write-rules faulty.toml", 1, FAILS, codes=["layout"])
    yield step(f"compare {source} {faulty} --rules faulty.toml", 1, FAILS, codes=["layout"])
    yield step(f"compare {source} {honest} --write-rules honest.toml", 1, "different", codes=["proposed-rule"])
    yield step(f"compare {source} {honest} --rules honest.toml", 0, "equivalent", counts={"missing": 0, "extra": 0})
    yield step(f"compare {source} {faulty} --rules honest.toml", 1, "different", entries={culprit: differs()})
