"""A tiny model of each type, with a tokenizer that llama.cpp's converter takes, and what the converter makes of it."""

import contextlib
import functools
import io
import json
import shutil
from pathlib import Path
from unittest import mock

import sentencepiece
import tokenizers as tk
import torch
import transformers as tf
from safetensors.torch import load_file
from tiny import AUTOS, MOST_PARAMETERS, modeling_auto, shrunk

from gguf_kit import SENTENCES, convert
from kit import edit_json, read_json, save_st, without, write_json

VOCABULARY = 400
SIZES = {
    r"vocab_size": VOCABULARY,
    r"pad_token_id$": 0,
    r"eos_token_id$": 2,
    r"shared_experts|n_group|topk_group": 1,
    r"per_tok|top_?k$|top_k_experts|moe_k": 2,
    r"experts$": 4,
    r"kv_shared|nextn|mtp": 0,
    r"dense_layers|dense_replace": 1,
    r"(layers?|depth|blocks)$": 4,
    r"(key_value|kv)_heads$": 2,
    r"heads?$": 4,
    r"intermediate|ffn|d_ff|d_inner|mlp_dim|feedforward": 64,
    r"hidden|d_model|n_embd|^dim$|embedding_size": 32,
    r"position|n_ctx|seq_len": 256,
}
#: What a type needs besides its shrunk defaults, to be built or to be like its published models. A row's key lists its
#: types. `stored` has keys of published configs that transformers 5 no longer writes, `transposed` ends the names of
#: tensors that are published so, and `flags` are the converter's.
CHANGES = json.loads(Path(__file__).with_name("gguf_changes.json").read_text())
#: Tokens that some converter classes look up.
MARKS = ["[gMASK]", "<|user|>", "<|observation|>", "<unk>", "<|startoftext|>"]
SAVING = "stored", "transposed", "flags"


def classes():
    """For each model type, the first of its Auto classes that the converter has a class for."""
    from conversion import TEXT_MODEL_MAP

    found = {}
    for auto in sorted(AUTOS, key=lambda auto: auto == "ForMaskedLM"):
        for model_type, name in getattr(modeling_auto, f"AutoModel{auto}")._model_mapping._model_mapping.items():
            if name in TEXT_MODEL_MAP:
                found.setdefault(model_type, name)
    return dict(sorted(found.items()))


def merged(arguments, changes):
    nested = {key: merged(arguments.get(key, {}), it) for key, it in changes.items() if key.endswith("_config")}
    return arguments | changes | nested


def changes_for(model_type):
    return functools.reduce(merged, (row for types, row in CHANGES.items() if model_type in types.split()), {})


def built(model_type, class_name):
    """Weights large enough that attention, routing and every norm show in the outputs."""
    cls, config_class = getattr(tf, class_name), tf.CONFIG_MAPPING[model_type]
    arguments, changes = shrunk(config_class(), SIZES), without(changes_for(model_type), *SAVING)
    is_nested = "text_config" in arguments and "text_config" not in changes
    arguments = merged(arguments, {"text_config": changes} if is_nested else changes)
    with torch.device("meta"):
        if (count := sum(it.numel() for it in cls(config_class(**arguments)).parameters())) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = cls(config_class(**arguments))
    for parameter in model.parameters():
        is_scale = parameter.ndim == 1 and bool((parameter == 1).all())
        parameter.data.normal_(float(is_scale), 0.2)
    return model.eval()


def byte_level(folder, is_wrapped=False):
    special = ["<|pad|>", "<|begin|>", "<|endoftext|>"]
    tokenizer = tk.Tokenizer(tk.models.BPE())
    tokenizer.pre_tokenizer = tk.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tk.decoders.ByteLevel()
    options = {"special_tokens": special, "initial_alphabet": tk.pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(SENTENCES, tk.trainers.BpeTrainer(vocab_size=280, show_progress=False, **options))
    tokenizer.add_special_tokens(MARKS)
    tokenizer.add_special_tokens([f"<|spare{n}|>" for n in range(VOCABULARY - tokenizer.get_vocab_size())])
    if is_wrapped:
        ends = [(token, tokenizer.token_to_id(token)) for token in special[1:]]
        tokenizer.post_processor = tk.processors.TemplateProcessing(f"{special[1]} $A {special[2]}", None, ends)
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(folder)


def train_pieces(path, **options):
    spare = [f"<spare{n}>" for n in range(VOCABULARY - options.pop("learned"))]
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES),
            model_writer=file,
            vocab_size=VOCABULARY,
            control_symbols=spare,
            normalization_rule_name="identity",
            minloglevel=2,
            **options,
        )
    return spare


def pieces(folder, cls=tf.LlamaTokenizer):
    roles = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "add_dummy_prefix": cls is tf.LlamaTokenizer}
    options = {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False}
    spare = train_pieces(folder / "tokenizer.model", learned=290, **roles, **options)
    names = {
        "pad_token": "<pad>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "mask_token": spare[0],
    }
    settings = {"tokenizer_class": cls.__name__, "add_bos_token": True, "extra_special_tokens": spare[1:]}
    write_json(folder / "tokenizer_config.json", settings | names)
    cls.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))


def unigram(folder):
    train_pieces(folder / "spiece.model", learned=22, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0})
    tf.T5Tokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))


def word_pieces(folder):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *sorted(set(SENTENCES[0].split()))]
    tokens += [f"word{n}" for n in range(VOCABULARY - len(tokens))]
    tf.BertTokenizer(vocab={token: id for id, token in enumerate(tokens)}).save_pretrained(folder)


def tokenizers_for(model_type):
    if model_type in ("bert", "distilbert", "camembert", "xlm-roberta", "nomic_bert", "jina_embeddings_v3"):
        return [word_pieces]
    if model_type == "modernbert":
        return [functools.partial(byte_level, is_wrapped=True)]
    if "t5" in model_type:
        return [unigram]
    return [functools.partial(pieces, cls=tf.GemmaTokenizer)] if "gemma" in model_type else [byte_level, pieces]


def with_stored_keys():
    """The converter reads config.json through transformers, and was written for a release that changes no key."""
    from conversion.base import ModelBase

    load = ModelBase.load_hparams
    both = lambda path, *args, **more: load(path, *args, **more) | read_json(path / "config.json")  # noqa: E731
    return mock.patch.object(ModelBase, "load_hparams", staticmethod(both))


def converted(model_type, class_name, work):
    """Writes hf and model.gguf into `work`, and returns the model. Raises what the first attempt did."""
    model, folder, refusals = built(model_type, class_name), work / "hf", []
    stored, transposed, flags = (changes_for(model_type).get(key, ()) for key in SAVING)
    for save_tokenizer in tokenizers_for(model_type):
        shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(folder)
        edit_json(folder / "config.json", lambda config: config.get("text_config", config).update(stored))
        state = load_file(weights := folder / "model.safetensors")
        save_st({name: it.mT if name.endswith(tuple(transposed)) else it for name, it in state.items()}, weights)
        (folder / "generation_config.json").unlink(missing_ok=True)
        save_tokenizer(folder)
        try:
            with contextlib.redirect_stderr(io.StringIO()), with_stored_keys():
                convert(str(work / "model.gguf"), "--outtype", "f32", *flags, folder=str(folder))
            return model
        except (Exception, SystemExit) as error:  # noqa: BLE001
            refusals.append(error)
    raise refusals[0]
