"""ONNX exports against the folders, configs and names of transformers, and against no names at all."""

import copy
import shutil

import numpy as np
import onnx
import torch
import transformers as tf
from torch import nn
from torch.nn import functional

from kit import PASSES, case, step
from onnx_exports_kit import (
    IDS,
    SMALL,
    TEXT,
    Stack,
    anonymise,
    assert_agrees,
    assert_differs,
    bert,
    export,
    export_named,
    rebuilt,
    run,
    shaken,
    slim,
    twin,
)
from onnx_kit import crossed, edited


@case
def unused_pooler():
    """An encoder exported for its hidden states needs no pooler, and the report says that it was left out.
    A classifier that skips its pooler, or an encoder that lost a layer, is another model."""
    model = bert(num_hidden_layers=2)
    model.save_pretrained("encoder")
    export_named(model, TEXT, "hidden-states.onnx")
    assert_agrees(model, "hidden-states.onnx", TEXT)
    short = copy.deepcopy(model)
    del short.encoder.layer[1]
    export_named(short, TEXT, "layer-lost.onnx")
    assert_differs(model, "layer-lost.onnx", TEXT)
    classifier = bert(tf.BertForSequenceClassification)
    classifier.save_pretrained("classifier")
    skipping = copy.deepcopy(classifier)
    skipping.bert.pooler.dense = nn.Identity()
    export_named(skipping, TEXT, "pooler-skipped.onnx", "logits")
    assert_differs(classifier, "pooler-skipped.onnx", TEXT)
    yield step("compare encoder hidden-states.onnx", 0, PASSES, says=["pooler"])
    yield step("compare encoder layer-lost.onnx", 1, "different", codes=["missing"])
    yield step("compare classifier pooler-skipped.onnx", 1, "different", says=["pooler.*missing"])


@case
def renamed_on_saving():
    """transformers saves a ViT under older names than its modules have, and nodes carry the modules' names."""
    config = tf.ViTConfig(**SMALL, image_size=8, patch_size=4)
    model, inputs = shaken(tf.ViTForImageClassification(config), 0.2), {"pixel_values": torch.randn(2, 3, 8, 8)}
    model.save_pretrained("source")
    export(model, inputs, "model.onnx")
    assert_agrees(type(model).from_pretrained("source"), "model.onnx", inputs)
    twin(
        model, *(name for name in model.state_dict() if name.endswith(("q_proj.weight", "k_proj.weight")))
    ).save_pretrained("exchanged")
    assert_differs(type(model).from_pretrained("exchanged"), "model.onnx", inputs)
    yield step("compare source model.onnx", 0, PASSES)
    yield step("compare exchanged model.onnx", 1, "different", codes=["swapped"])


def four_bits(model, inputs, path, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    export(model, inputs, path, dynamo=False, opset_version=21)
    quantizer = MatMulNBitsQuantizer(onnx.load(path), **options)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    assert any(node.op_type == "MatMulNBits" for node in onnx.load(path).graph.node)
    with torch.no_grad():
        expected = model(**inputs).numpy()
    return np.linalg.norm(run(path, inputs) - expected) / np.linalg.norm(expected)


@case
def four_bit_matmul():
    """MatMulNBits, with and without zero points, is close under --allow-quantized, unless two layers are exchanged."""
    model = Stack(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)).eval()
    inputs = {"x": torch.randn(2, 5, 32)}
    torch.save(model.state_dict(), "a.pt")
    assert four_bits(model, inputs, "symmetric.onnx", block_size=16, is_symmetric=True) < 0.2
    assert four_bits(model, inputs, "zero-points.onnx", block_size=32, is_symmetric=False) < 0.2
    four_bits(
        twin(model, "blocks.0.weight", "blocks.2.weight"), inputs, "exchanged.onnx", block_size=16, is_symmetric=True
    )
    four_bits(twin(model, "blocks.4.weight"), inputs, "changed.onnx", block_size=32, is_symmetric=False)
    assert_differs("symmetric.onnx", "exchanged.onnx", inputs)
    assert_differs("zero-points.onnx", "changed.onnx", inputs)
    yield step("compare a.pt symmetric.onnx --allow-quantized", 0, "close")
    yield step("compare a.pt zero-points.onnx --allow-quantized", 0, "close")
    yield step("compare a.pt exchanged.onnx --allow-quantized", 1, "different", counts={"different": 2})
    yield step("compare a.pt changed.onnx --allow-quantized", 1, "different", counts={"different": 1})
    yield step("compare a.pt symmetric.onnx", 1, says=["allow-quantized"])


def export_halves(model, folder):
    """encoder_model.onnx and decoder_model.onnx beside the config, as optimum lays out a sequence-to-sequence model."""
    model.config.save_pretrained(folder)
    export_named(model.get_encoder(), TEXT, f"{folder}/encoder_model.onnx")
    decoder, forward = copy.deepcopy(model), type(model).forward
    decoder.forward = lambda ids, hidden: forward(
        decoder, decoder_input_ids=ids, encoder_outputs=(hidden,), use_cache=False
    )[0]
    inputs = {"input_ids": IDS, "encoder_hidden_states": torch.from_numpy(run(f"{folder}/encoder_model.onnx", TEXT))}
    export(decoder, inputs, f"{folder}/decoder_model.onnx", dynamo=False, output="logits", opset_version=18)
    return run(f"{folder}/decoder_model.onnx", inputs)


@case
def encoder_and_decoder_files():
    """One model in two graphs, which both hold the shared embedding. A fault in either, or a lost one, fails."""
    config = tf.BartConfig(
        vocab_size=16,
        d_model=8,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=12,
        decoder_ffn_dim=12,
        max_position_embeddings=8,
    )
    config._attn_implementation = "eager"
    model = shaken(tf.BartForConditionalGeneration(config))
    model.final_logits_bias.normal_()
    model.save_pretrained("source")
    with torch.no_grad():

        def logits(model):
            hidden = model.get_encoder()(**TEXT)[0]
            return model(decoder_input_ids=IDS, encoder_outputs=(hidden,), use_cache=False)[0].numpy()

        found = export_halves(model, "onnx")
        assert np.abs(found - logits(model)).max() < 5e-5
        for half in ("encoder", "decoder"):
            faulty = twin(model, f"model.{half}.layers.0.fc2.weight")
            assert np.abs(found - logits(faulty)).max() > 1e-3
            faulty.save_pretrained(f"other-{half}")
    shutil.copytree("onnx", "no-decoder", ignore=shutil.ignore_patterns("decoder*"))
    yield step("compare source onnx", 0, PASSES)
    yield step("compare other-encoder onnx", 1, "different", says=["encoder.layers.0.fc2"])
    yield step("compare other-decoder onnx", 1, "different", says=["decoder.layers.0.fc2"])
    yield step("compare source no-decoder", 1, "different", codes=["missing"])
    yield step("check onnx", 0, "sound")


def against_config(model, inputs, **settings):
    model.save_pretrained("source")
    loaded = type(model).from_pretrained("source")
    export_named(model, inputs, "model.onnx")
    assert_agrees(loaded, "model.onnx", inputs)
    yield step("compare source model.onnx", 0, PASSES)
    for key, value in settings.items():
        path = key.replace("_", "-") + ".onnx"
        export_named(rebuilt(model, **{key: value}), inputs, path)
        assert_differs(loaded, path, inputs)
        yield step(f"compare source {path}", 1, "different", says=[f"{key} is .* in the config"])
        yield step(f"compare source {path} --ignore-setting {key}", 0, PASSES)


@case
def graph_at_odds_with_config():
    """The weights are the folder's, but the graph's epsilon, activation or heads are not those of config.json."""
    yield from against_config(
        bert(tf.BertForTokenClassification), TEXT, layer_norm_eps=1e-2, hidden_act="relu", num_attention_heads=4
    )


def nameless(model, inputs, *exchanged):
    """Values alone cannot tell these two graphs apart, so the honest one is left unproved too."""
    torch.save(model.state_dict(), "a.pt")
    for path, exported in (("honest.onnx", model), ("exchanged.onnx", twin(model, *exchanged))):
        export(exported, inputs, path, dynamo=False)
        anonymise(path)
    assert_agrees(model, "honest.onnx", inputs)
    assert_differs(model, "exchanged.onnx", inputs)
    export(model, inputs, "named.onnx", dynamo=False)
    yield step("compare a.pt named.onnx", 0, PASSES)
    yield step("compare a.pt honest.onnx", 2, "error", codes=["by-content"], says=["parity"])
    yield step("compare a.pt exchanged.onnx", 2, "error", codes=["by-content"])


@case
def nameless_weights_exchanged():
    """A graph of numbered tensors holds every weight, but the gate's and the up projection's changed places."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = (nn.Linear(*size, bias=False) for size in ((8, 12), (8, 12), (12, 8)))

        def forward(self, x):
            return self.down(functional.silu(self.gate(x)) * self.up(x))

    yield from nameless(shaken(Model()), {"x": torch.randn(2, 5, 8)}, "gate.weight", "up.weight")


@case
def merged_decoder():
    """Optimum's merged decoder holds both decoders as branches of an If. Each decoder needs every layer."""
    config = tf.GPT2Config(
        vocab_size=16, n_embd=8, n_layer=2, n_head=2, n_positions=8, use_cache=False, bos_token_id=1, eos_token_id=1
    )
    config._attn_implementation = "eager"
    model = shaken(tf.GPT2LMHeadModel(config))
    model.save_pretrained("source")
    model.config.save_pretrained("onnx")
    export_named(model, TEXT, "onnx/decoder_model.onnx", "logits")
    merged = onnx.load("onnx/decoder_model.onnx")
    branch = onnx.helper.make_graph(merged.graph.node, "branch", [], merged.graph.output)
    branch.node[-1].output[0] = branch.output[0].name = "inner"
    del merged.graph.node[:]
    merged.graph.node.append(
        onnx.helper.make_node("If", ["use_cache_branch"], ["logits"], then_branch=branch, else_branch=branch)
    )
    merged.graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(merged, "onnx/decoder_model_merged.onnx")
    cached = TEXT | {"use_cache_branch": torch.tensor([True])}
    assert np.array_equal(run("onnx/decoder_model_merged.onnx", cached), run("onnx/decoder_model.onnx", TEXT))
    yield step("compare source onnx", 0, PASSES, prints=["decoder_model_merged.onnx"])
    short = copy.deepcopy(model)
    del short.transformer.h[1]
    for name, faulty in {"short": short, "stale": twin(model, "transformer.h.1.mlp.c_fc.weight")}.items():
        shutil.copytree("onnx", name, ignore=shutil.ignore_patterns("decoder_model.onnx"))
        export_named(faulty, TEXT, f"{name}/decoder_model.onnx", "logits")
        assert_differs(model, f"{name}/decoder_model.onnx", TEXT)
    yield step("compare source short", 1, "different", says=["decoder_model lacks transformer.h.1"])
    yield step("compare source stale", 1, "different", counts={"different": 1})


@case
def order_of_calls():
    """onnxslim drops dynamo's notes, so only the order of transformers' calls places a layer that has no bias."""
    config = tf.LlamaConfig(**SMALL, vocab_size=16, use_cache=False)
    model, inputs = shaken(tf.LlamaModel(config)), {"input_ids": IDS}
    model.save_pretrained("source")
    torch.save(model.state_dict(), "a.pt")
    export(model, inputs, "model.onnx")
    slim("model.onnx", "model.onnx")
    assert_agrees(model, "model.onnx", inputs)
    twin(model, "layers.0.mlp.gate_proj.weight", "layers.0.mlp.up_proj.weight").save_pretrained("exchanged")
    twin(model, "layers.0.mlp.gate_proj.weight").save_pretrained("changed")
    assert_differs(model, edited("model.onnx", "rewired.onnx", crossed("MatMul")), inputs)
    yield step("compare source model.onnx", 0, "equivalent")
    yield step("compare changed model.onnx", 1, "different", counts={"different": 1})
    for line in ("exchanged model.onnx", "source rewired.onnx", "a.pt model.onnx"):
        yield step(f"compare {line}", 2, "error", codes=["by-content"])
