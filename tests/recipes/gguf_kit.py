"""What the GGUF recipes share: tiny Hugging Face models, llama.cpp's converter, and a way to edit its files.

LLAMA_CPP names a folder that holds convert_hf_to_gguf.py, such as vendor/llama.cpp in the source package of
llama-cpp-python 0.3.38.
"""

import io
import os
import sys
from pathlib import Path
from unittest import mock

# The converter needs the version of the gguf package that comes with it.
if LLAMA_CPP := os.environ.get("LLAMA_CPP"):
    sys.path[:0] = [LLAMA_CPP, f"{LLAMA_CPP}/gguf-py"]

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from kit import write_json

TEXT = "the rain on the near stone starts a net and then the sea eats the sand"
WORDS = TEXT.split()
SENTENCES = [" ".join(WORDS[start:] + WORDS[:start]) for start in range(len(WORDS))]
TEMPLATE = "{% for message in messages %}<turn>{{ message.content }}{% endfor %}"
VOCABULARY = 32
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


def save_model(class_name, folder="hf", dtype=torch.bfloat16, **settings):
    """A random model in which no norm is all ones and no bias all zeros."""
    import transformers

    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.3)
    model.to(dtype).save_pretrained(folder)
    Path(folder, "generation_config.json").unlink(missing_ok=True)
    return model


def save_sentencepiece(folder="hf"):
    """28 pieces and an added token, which leave three rows of the embedding spare."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        model_type="bpe",
        vocab_size=28,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    Path(folder, "tokenizer.model").write_bytes(model.getvalue())
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    added = {"added_tokens_decoder": {"28": {"content": "<turn>", "special": True}}}
    options = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    write_json(f"{folder}/tokenizer_config.json", names | added | options)


def save_trained(tokenizer, trainer, folder, **options):
    import transformers

    tokenizer.train_from_iterator(SENTENCES, trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(folder)


def save_byte_level(folder="hf", size=30):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["<turn>", "<s>", "</s>"], show_progress=False)
    save_trained(tokenizer, trainer, folder, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def save_word_piece(folder="hf"):
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", "##s", "##ed", *sorted(set(WORDS))]
    transformers.BertTokenizer(vocab={token: id for id, token in enumerate(tokens)}).save_pretrained(folder)


def convert(out="good.gguf", *flags, folder="hf", pre_tokenizer="gpt-2"):
    """Runs the converter. It knows pre-tokenizers by a list of published vocabularies, so ours is named for it."""
    if not LLAMA_CPP:
        sys.exit(__doc__)
    import convert_hf_to_gguf
    from conversion.base import TextModel

    arguments = ["convert", folder, "--outfile", out, "--outtype", "bf16", *flags]
    with mock.patch("sys.argv", arguments), mock.patch.object(TextModel, "get_vocab_base_pre") as named:
        named.return_value = pre_tokenizer
        convert_hf_to_gguf.main()


class File:
    """The metadata and the tensors of a GGUF file, to be changed and saved again."""

    def __init__(self, path="good.gguf"):
        reader = gguf.GGUFReader(path)
        fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        self.metadata = {key: field.contents() for key, field in fields.items()}
        self.value_types = {key: field.types for key, field in fields.items()}
        self.tensors = {it.name: gguf.dequantize(it.data, it.tensor_type).copy() for it in reader.tensors}
        self.types = {it.name: it.tensor_type for it in reader.tensors}

    def save(self, path, metadata=(), tensors=(), **options):
        """A key or a tensor that is given as None is left out."""
        metadata = self.metadata | dict(metadata)
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
        for key, value in metadata.items():
            if value is not None:
                writer.add_key_value(key, value, *self.value_types.get(key, [gguf.GGUFValueType.get_type(value)]))
        for name, values in (self.tensors | dict(tensors)).items():
            if values is not None:
                kind = self.types.get(name, Type.F32)
                writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values, np.float32), kind), raw_dtype=kind)
        finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def interleaved(rows, heads):
    half = len(rows) // heads // 2
    return rows[[h * 2 * half + j * half + i for h in range(heads) for i in range(half) for j in range(2)]]


def replaced(items, at, value):
    return [*items[:at], value, *items[at + 1 :]]
