"""Every stage of a tokenizer, judged by the ids and the text that transformers gives."""

import copy
import io
import shutil
from pathlib import Path
from unittest import TestCase

import sentencepiece
import tokenizers as tk
import transformers as tf
from sentencepiece import sentencepiece_model_pb2

from kit import case, passes, step, write_json
from loader_kit import CORPUS, decoder, edit, export, twin

TEXTS = [*CORPUS, "The Cat ATE", "ﬁne 2021 ｔｅａ"]  # noqa: RUF001


def reads(folder, **options):
    """The ids and the decoded text that a folder's tokenizer gives."""
    tokenizer = tf.AutoTokenizer.from_pretrained(folder, **options)
    return [(ids := tokenizer(text)["input_ids"], tokenizer.decode(ids)) for text in TEXTS]


def pieces(corpus=CORPUS, **options):
    """A trained SentencePiece model, as a message that can be edited."""
    out = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=out,
        normalization_rule_name="identity",
        minloglevel=2,
        **{"vocab_size": 40, "model_type": "bpe", "hard_vocab_limit": False} | options,
    )
    return sentencepiece_model_pb2.ModelProto.FromString(out.getvalue())


def llama_with_pieces(model, folder, proto):
    (export(model, folder) / "tokenizer.model").write_bytes(proto.SerializeToString())
    write_json(
        f"{folder}/tokenizer_config.json",
        {
            "tokenizer_class": "LlamaTokenizer",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "unk_token": "<unk>",
            "legacy": False,
        },
    )


def swap_pieces(proto, first, second):
    other = copy.deepcopy(proto)
    other.pieces[first].piece, other.pieces[second].piece = proto.pieces[second].piece, proto.pieces[first].piece
    return other


@case
def sentencepiece_model_changed():
    """The record of where a SentencePiece model was trained is bookkeeping; the order of its pieces is not."""
    model, proto = decoder(vocab_size=40, num_hidden_layers=1), pieces()
    llama_with_pieces(model, "source", proto)
    llama_with_pieces(model, "swapped", swap_pieces(proto, 4, 5))
    proto.trainer_spec.model_prefix = "release"
    proto.trainer_spec.input.append("corpus.txt")
    llama_with_pieces(model, "rewritten", proto)
    assert reads("source") == reads("rewritten") != reads("swapped")
    yield passes("compare source rewritten")
    yield step("compare source swapped", 1, "different", says=["token"], codes=["tokenizer"])


@case
def sentencepiece_saved_as_json():
    """transformers saves tokenizer.model as tokenizer.json: the same pieces pass, and another model's do not."""
    model, proto = decoder(vocab_size=40, num_hidden_layers=1), pieces()
    llama_with_pieces(model, "source", proto)
    llama_with_pieces(model, "scratch", swap_pieces(proto, 4, 5))
    tf.AutoTokenizer.from_pretrained("source").save_pretrained(export(model, "saved"))
    tf.AutoTokenizer.from_pretrained("scratch").save_pretrained(export(model, "other"))
    shutil.rmtree("scratch")
    assert not Path("other/tokenizer.model").exists()
    assert reads("source") == reads("saved") != reads("other")
    yield passes("compare source saved")
    yield step("compare source other", 1, "different", says=["token"], codes=["tokenizer"])


def byte_pairs(model, folder, **stages):
    """A byte-level tokenizer of the generic class, which uses tokenizer.json as it stands."""
    backend = tk.Tokenizer(tk.models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        tk.pre_tokenizers.ByteLevel(add_prefix_space=False),
        tk.decoders.ByteLevel(),
    )
    backend.train_from_iterator(
        TEXTS, tk.trainers.BpeTrainer(vocab_size=64, special_tokens=["<|endoftext|>"], show_progress=False)
    )
    for name, stage in stages.items():
        setattr(backend, name, stage)
    backend.save(str(export(model, folder) / "tokenizer.json"), pretty=False)
    write_json(
        f"{folder}/tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast"}
        | dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    )
    return backend


def as_vocabulary_files(source, folder, backend):
    """The same vocabulary as vocab.json and merges.txt, for GPT-2's class to build its own stages around."""
    (twin(source, folder) / "tokenizer.json").unlink()
    backend.model.save(folder)
    edit(f"{folder}/tokenizer_config.json", tokenizer_class="GPT2Tokenizer")


@case
def normalizer_lost():
    """Saving through GPT-2's class drops a normaliser that the generic class kept."""
    model = decoder(vocab_size=64, num_hidden_layers=1)
    byte_pairs(model, "source", normalizer=tk.normalizers.Lowercase())
    tf.AutoTokenizer.from_pretrained("source").save_pretrained(export(model, "saved"))
    tf.GPT2Tokenizer.from_pretrained("source").save_pretrained(export(model, "lost"))
    assert reads("source") == reads("saved") != reads("lost")
    yield passes("compare source saved")
    yield step("compare source lost", 1, "different", says=["normali[sz]er"], codes=["tokenizer"])


@case
def post_processor_lost():
    """The export has only vocab.json and merges.txt, so nothing adds the closing token any more."""
    model = decoder(vocab_size=64, num_hidden_layers=1)
    backend = byte_pairs(
        model,
        "source",
        post_processor=tk.processors.TemplateProcessing(
            single="$A <|endoftext|>",
            pair="$A <|endoftext|> $B:1 <|endoftext|>:1",
            special_tokens=[("<|endoftext|>", 0)],
        ),
    )
    tf.AutoTokenizer.from_pretrained("source").save_pretrained(export(model, "saved"))
    as_vocabulary_files("source", "lost", backend)
    assert reads("source") == reads("saved") != reads("lost")
    yield passes("compare source saved")
    yield step("compare source lost", 1, "different", says=["post.?processor|eos"], codes=["tokenizer"])


@case
def decoder_changed():
    """The ids are equal and the decoded text is not: one export has no decoder, and one only that of its class."""
    model = decoder(vocab_size=64, num_hidden_layers=1)
    backend = byte_pairs(
        model, "source", decoder=tk.decoders.Sequence([tk.decoders.ByteLevel(), tk.decoders.Replace("12", "twelve")])
    )
    tf.AutoTokenizer.from_pretrained("source").save_pretrained(export(model, "saved"))
    edit(twin("source", "none") / "tokenizer.json", decoder=None)
    as_vocabulary_files("source", "plain", backend)
    assert reads("source") == reads("saved")
    for folder in ("none", "plain"):
        assert reads(folder) != reads("source") and [ids for ids, _ in reads(folder)] == [
            ids for ids, _ in reads("source")
        ]
    yield passes("compare source saved")
    yield step("compare source none", 1, "different", says=["decoder"], codes=["tokenizer"])
    yield step("compare source plain", 1, "different", says=["decoder"], codes=["tokenizer"])


@case
def tokenizer_cut_short_on_both_sides():
    """Equal bytes are no pass when the loader cannot parse them."""
    model = decoder(vocab_size=64, num_hidden_layers=1)
    byte_pairs(model, "whole")
    twin("whole", "copy")
    path = twin("whole", "cut") / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:200])
    twin("cut", "cut-copy")
    assert reads("whole") == reads("copy")
    with TestCase().assertRaises(ValueError):
        reads("cut-copy")
    yield passes("compare whole copy")
    yield step("check cut-copy", 1, "broken", codes=["bad-json"])
    yield step("compare cut cut-copy", 1, "broken", says=[r"tokenizer\.json"], codes=["bad-json"])


@case
def truncation_left_by_a_call():
    """A call's truncation stays in tokenizer.json, and cuts the text of each program that reads that file."""
    backend = tk.Tokenizer(tk.models.WordLevel({"<unk>": 0, "<pad>": 1, "the": 2, "cat": 3}, "<unk>"))
    backend.pre_tokenizer = tk.pre_tokenizers.Whitespace()
    model, ids = decoder(), {}
    calls = {"source": {}, "padded": {"padding": True}, "cut": {"truncation": True, "max_length": 2}}
    calls["filled"] = {"padding": "max_length", "max_length": 9}
    for folder, options in calls.items():
        tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=copy.deepcopy(backend), pad_token="<pad>")
        tokenizer(CORPUS, **options)
        tokenizer.save_pretrained(export(model, folder))
        ids[folder] = tk.Tokenizer.from_file(f"{folder}/tokenizer.json").encode(CORPUS[0]).ids
    assert [folder for folder in calls if ids[folder] != ids["source"]] == ["cut", "filled"]
    yield passes("compare source padded")
    yield step("compare source cut", 1, "different", codes=["tokenizer"], says=["truncation.max_length is 2"])
    yield step("compare source filled", 1, "different", codes=["tokenizer"], says=["padding"])
    yield passes("compare source cut --ignore-setting truncation")
