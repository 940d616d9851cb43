"""The modules of sentence-transformers."""

import shutil

import numpy as np
import sentence_transformers as st
import transformers as tf
from sentence_transformers.sentence_transformer import modules as stages

from kit import case, passes, read_json, step, write_json
from loader_kit import CORPUS, edit, encoder, export, twin


def word_piece():
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "the",
        "cat",
        "sat",
        "on",
        "mat",
        "a",
        "dog",
        "ran",
        "to",
        "barn",
        "##s",
    ]
    return tf.BertTokenizer(vocab={word: i for i, word in enumerate(words)})


def sentence_encoder():
    """The first stage of a sentence-transformers model."""
    word_piece().save_pretrained(export(encoder(), "backbone"))
    stage = stages.Transformer("backbone")
    stage.model.load_state_dict({name: value.clone() for name, value in stage.model.state_dict().items()}, assign=True)
    shutil.rmtree("backbone")
    return stage


def save_sentence_model(folder, *modules, **options):
    st.SentenceTransformer(modules=list(modules), device="cpu", **options).save(folder, create_model_card=False)


def embeds_alike(source, folder):
    found = [st.SentenceTransformer(name, device="cpu").encode(CORPUS) for name in (source, folder)]
    return np.array_equal(*found)


@case
def sentence_pooling_changed():
    """Mean pooling became CLS pooling; the older spelling of mean pooling is the same model."""
    save_sentence_model("source", sentence_encoder(), stages.Pooling(8, "mean"))
    write_json(
        twin("source", "older") / "1_Pooling/config.json",
        {
            "word_embedding_dimension": 8,
            "pooling_mode_cls_token": False,
            "pooling_mode_mean_tokens": True,
            "pooling_mode_max_tokens": False,
            "pooling_mode_mean_sqrt_len_tokens": False,
        },
    )
    edit(twin("source", "cls") / "1_Pooling/config.json", pooling_mode="cls")
    assert embeds_alike("source", "older") and not embeds_alike("source", "cls") and not embeds_alike("older", "cls")
    yield passes("compare older source")
    yield step("compare source cls", 1, "different", says=["pooling"], codes=["setting"])
    yield step("compare older cls", 1, "different", says=["pooling"], codes=["setting"])


def routed(folder):
    """A shared encoder, then a projection for queries and another for documents."""
    router = stages.Router.for_query_document([stages.Dense(8, 4)], [stages.Dense(8, 4)])
    save_sentence_model(folder, sentence_encoder(), stages.Pooling(8, "mean"), router)


@case
def sentence_router_changed():
    """A Router sends plain text down its other route."""
    routed("source")
    twin("source", "copy")
    path = twin("source", "rerouted") / "2_Router/router_config.json"
    edit(path, parameters=read_json(path)["parameters"] | {"default_route": "query"})
    assert embeds_alike("source", "copy") and not embeds_alike("source", "rerouted")
    yield passes("compare source copy")
    yield step("compare source rerouted", 1, "different", says=["route"], codes=["setting"])
