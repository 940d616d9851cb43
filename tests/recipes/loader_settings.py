"""Keys of config.json, judged by what transformers makes of them."""

import codecs
from pathlib import Path

import torch
import transformers as tf

from kit import FAILS, case, cast, passes, save_st, step, write_json
from loader_kit import IDS, decoder, encoder, export, loads, shaken, twin


@case
def is_causal_on_one_side():
    """A key that no config class lists makes attention look both ways; a key at its default changes nothing."""
    model = decoder()
    export(model, "source")
    twin("source", "default", drop=["attention_bias", "mlp_bias"])
    twin("source", "both-ways", is_causal=False)
    assert (loads("default", model), loads("both-ways", model)) == ("same", "other")
    yield passes("compare source default")
    yield step("compare source both-ways", 1, "different", says=["is_causal"], codes=["setting"])
    yield step("compare both-ways source", 1, "different", says=["is_causal"], codes=["setting"])


@case
def config_dtype_narrowed():
    """The weights are still f32, but the config makes the loader cast them; an allowed cast may change that key."""
    model = decoder()
    export(model, "source")
    twin("source", "respelled", drop=["dtype"], torch_dtype="float32")
    twin("source", "narrowed", dtype="bfloat16")
    twin("source", "cast", cast(model.state_dict(), torch.bfloat16), dtype="bfloat16")
    assert (loads("respelled", model), loads("narrowed", model)) == ("same", "other")
    yield passes("compare source respelled")
    yield step("compare source cast --allow-cast", 0, "close")
    yield step("compare source narrowed", 1, "different", says=["dtype"], codes=["setting"])


@case
def quantization_config_gained():
    """The weights are unchanged, but the export's config asks the loader for 4-bit layers."""
    model = decoder()
    export(model, "source")
    twin("source", "copy")
    twin(
        "source",
        "gained",
        quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    )
    assert loads("copy", model) == "same" and loads("gained", model) != "same"
    yield passes("compare source copy")
    yield step("compare source gained", 1, FAILS, says=["quantization_config"], codes=["setting"])


@case
def folder_lost_all_settings():
    """Only the weights were copied: as a file that passes and says so, and as a folder it does not."""
    model = decoder()
    export(model, "source")
    save_st(model.state_dict(), "bare/model.safetensors")
    assert loads("bare", model) == "broken"
    yield passes("compare source bare/model.safetensors")
    yield passes("compare source bare --weights-only")
    yield step("compare source bare", 1, FAILS, says=["config|settings"], codes=["setting"])


def add_bom(path):
    Path(path).write_bytes(codecs.BOM_UTF8 + Path(path).read_bytes())


@case
def config_saved_with_a_bom():
    """An editor's line endings are harmless; its byte order mark stops transformers, changed config or not."""
    model = decoder()
    export(model, "source")
    path = twin("source", "crlf") / "config.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    add_bom(twin("source", "changed", rms_norm_eps=0.1) / "config.json")
    add_bom(twin("source", "marked") / "config.json")
    assert [loads(folder, model) for folder in ("crlf", "changed", "marked")] == ["same", "broken", "broken"]
    yield passes("compare source crlf")
    yield step("compare source changed", 1, FAILS, codes=["encoding"])
    yield step("compare source marked", 1, "broken", says=[r"config\.json"], codes=["encoding"])


@case
def old_config_saved_again():
    """A config from transformers 4 is loaded and saved: its obsolete keys go and new defaults appear."""
    model = encoder(tf.AutoModelForMaskedLM)
    export(model, "old")
    write_json(
        "old/config.json",
        {
            "architectures": ["BertForMaskedLM"],
            "model_type": "bert",
            "vocab_size": 16,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": 16,
            "hidden_act": "gelu",
            "layer_norm_eps": 1e-12,
            "pad_token_id": 0,
            "type_vocab_size": 2,
            "gradient_checkpointing": False,
            "output_past": True,
            "position_embedding_type": "absolute",
            "_num_labels": 2,
            "finetuning_task": None,
            "pruned_heads": {},
            "torchscript": False,
            "use_bfloat16": False,
            "do_sample": False,
            "max_length": 20,
            "num_beams": 1,
            "temperature": 1.0,
            "transformers_version": "4.6.0.dev0",
        },
    )
    tf.AutoModelForMaskedLM.from_pretrained("old").save_pretrained("new")
    twin("new", "tidied", drop=["gradient_checkpointing", "output_past"])
    twin("new", "relu", hidden_act="relu")
    found = [loads(folder, model, tf.AutoModelForMaskedLM) for folder in ("old", "new", "tidied", "relu")]
    assert found == ["same", "same", "same", "other"]
    yield passes("compare old new")
    yield passes("compare old tidied")
    yield step("compare old relu", 1, "different", says=["hidden_act"], codes=["setting"])


@case
def old_class_name_saved_again():
    """The first T5 configs name a class that has since been renamed, and saving writes the new name."""
    sizes = {
        "vocab_size": 16,
        "d_model": 4,
        "d_kv": 2,
        "d_ff": 4,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    (export(shaken(tf.T5ForConditionalGeneration(tf.T5Config(**sizes))), "old") / "generation_config.json").unlink()
    write_json(
        "old/config.json",
        sizes
        | {
            "architectures": ["T5WithLMHeadModel"],
            "model_type": "t5",
            "is_encoder_decoder": True,
            "eos_token_id": 1,
            "pad_token_id": 0,
            "n_positions": 512,
            "output_past": True,
        },
    )
    tf.AutoModelForSeq2SeqLM.from_pretrained("old").save_pretrained("new")
    twin("new", "drift", layer_norm_epsilon=0.1)
    old, new, drift = (
        tf.AutoModelForSeq2SeqLM.from_pretrained(folder)(IDS, decoder_input_ids=IDS).logits
        for folder in ("old", "new", "drift")
    )
    assert torch.equal(old, new) and not torch.equal(old, drift)
    yield passes("compare old new")
    yield step("compare old drift", 1, "different", says=["layer_norm_epsilon"], codes=["setting"])
