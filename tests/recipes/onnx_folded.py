"""Weights that an exporter or an optimiser folded, each beside a source that computes something else."""

import torch
import transformers as tf
from torch import nn
from torch.nn import functional

from kit import case, step
from onnx_exports_kit import (
    IDS,
    LEVEL,
    SMALL,
    Stack,
    against_sources,
    assert_agrees,
    assert_differs,
    default_export,
    export,
    optimise,
    shaken,
    slim,
    twin,
)


@case
def slices_and_joins():
    """A forward pass that slices one weight, joins two and reshapes a third: the graph holds only the results."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.qk, self.gate, self.up = nn.Linear(8, 16), nn.Linear(8, 6, bias=False), nn.Linear(8, 6, bias=False)
            self.shift = nn.Parameter(torch.zeros(3, 4))

        def forward(self, x):
            q = functional.linear(x, self.qk.weight[:8], self.qk.bias[:8])
            k = functional.linear(x, self.qk.weight[8:], self.qk.bias[8:])
            return functional.linear(q * k.tanh(), torch.cat([self.gate.weight, self.up.weight])) + self.shift.reshape(
                1, 1, 12
            )

    yield from default_export(
        shaken(Model()), {"x": torch.randn(2, 5, 8)}, "qk.weight", "shift", "gate.weight up.weight"
    )


@case
def weight_norm():
    """A vocoder's convolutions under weight_norm: the graph holds g * v / |v|, and the checkpoint g and v."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.pre = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3, padding=1))
            self.up = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(6, 3, 4, stride=2))

        def forward(self, x):
            return self.up(functional.leaky_relu(self.pre(x), 0.1))

    yield from default_export(
        shaken(Model()),
        {"x": torch.randn(2, 4, 9)},
        "pre.parametrizations.weight.original0",
        "up.parametrizations.weight.original1",
    )


@case
def lstm():
    """A two-way LSTM, whose gates are reordered and joined, and an LSTMCell, whose first step is folded."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.cell = nn.LSTM(4, 4, batch_first=True, bidirectional=True), nn.LSTMCell(8, 3)

        def forward(self, x):
            x = self.rnn(x)[0]
            return self.cell(x[:, -1], self.cell(x[:, 0]))[0]

    yield from default_export(
        shaken(Model()),
        {"x": torch.randn(2, 4, 4)},
        "cell.bias_hh",
        "rnn.bias_hh_l0_reverse",
        "rnn.weight_ih_l0 rnn.weight_hh_l0",
        "rnn.weight_hh_l0 rnn.weight_hh_l0_reverse",
    )


@case
def multihead_attention():
    """A learned query goes through nn.MultiheadAttention: the query is folded, and the packed projection cut up."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.probe = nn.Parameter(torch.randn(1, 1, 8))
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            return self.attention(self.probe.repeat(x.shape[0], 1, 1), x, x)[0]

    model, inputs = shaken(Model()), {"x": torch.randn(2, 5, 8)}
    yield from default_export(model, inputs, "probe", "attention.in_proj_weight", "attention.in_proj_bias")
    q, k, v = model.attention.in_proj_weight.data.chunk(3)
    model.attention.in_proj_weight.data = torch.cat([q, v, k])
    assert_differs(model, "model.onnx", inputs)
    torch.save(model.state_dict(), "keys-for-values.pt")
    yield step("compare keys-for-values.pt model.onnx", 1, "different", says=["in_proj_weight"])


@case
def class_token():
    """A ViT that adds the first row of its position table to the class token, and the rest to the patches."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.patch = nn.Conv2d(3, 8, 4, stride=4)
            self.cls_token, self.pos_embed = nn.Parameter(torch.zeros(1, 1, 8)), nn.Parameter(torch.zeros(1, 5, 8))
            self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)

        def forward(self, x):
            patches = self.patch(x).flatten(2).transpose(1, 2) + self.pos_embed[:, 1:]
            token = (self.cls_token + self.pos_embed[:, :1]).expand(x.shape[0], -1, -1)
            return self.head(self.norm(torch.cat([token, patches], 1))).mean(1)

    yield from default_export(shaken(Model()), {"x": torch.randn(2, 3, 8, 8)}, "cls_token", "pos_embed")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gamma = nn.Conv2d(4, 4, 3, padding=1), nn.Parameter(torch.full((4,), 0.1))

    def forward(self, x):
        return x + self.conv(x.tanh()) * self.gamma[:, None, None]


@case
def layer_scale():
    """Each block's layer scale is reshaped by the exporter, and multiplied into its convolution by ONNX Runtime."""
    model, inputs = shaken(Stack(Scaled(), Scaled())), {"x": torch.randn(2, 4, 5, 5)}
    export(model, inputs, "model.onnx")
    optimise("model.onnx", "optimised.onnx")
    yield from against_sources(
        model, inputs, ["model.onnx", "optimised.onnx"], "blocks.1.gamma", "blocks.0.gamma blocks.1.gamma"
    )


@case
def one_plus_weight():
    """Gemma's norms multiply by 1 + weight, and the graph holds the sum. One with the bare weight is another model."""
    config = tf.GemmaConfig(**SMALL, vocab_size=16, num_key_value_heads=1, head_dim=4, use_cache=False)
    model, inputs = shaken(tf.GemmaModel(config)), {"input_ids": IDS}
    yield from default_export(
        model, inputs, "norm.weight", "layers.0.input_layernorm.weight layers.0.post_attention_layernorm.weight"
    )
    model.norm.weight.data += 1
    assert_differs(model, "model.onnx", inputs)
    torch.save(model.state_dict(), "offset-lost.pt")
    yield step("compare offset-lost.pt model.onnx", 1, "different", says=["norm.weight"])


@case
def group_norm():
    """GroupNorm becomes an InstanceNormalization of ones and zeros, then a Mul and an Add with reshaped weights."""
    model = Stack(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1), nn.GroupNorm(4, 8))
    yield from default_export(
        shaken(model),
        {"x": torch.randn(2, 3, 6, 6)},
        "blocks.1.bias",
        "blocks.1.weight blocks.1.bias",
        "blocks.1.weight blocks.4.weight",
    )


@case
def merged_equal_weights():
    """Layers that are still at their starting values are equal, so the graph stores one tensor for all of them."""
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    model = Stack(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.GroupNorm(1, 5)).eval()
    yield from default_export(
        model,
        {"x": torch.randn(2, 5, 8)},
        "blocks.0.layers.1.norm1.weight",
        "blocks.0.layers.1.linear2.weight",
        "blocks.0.layers.1.self_attn.out_proj.bias",
    )


class Affine(nn.Module):
    """A frozen norm, as detection backbones have."""

    def __init__(self, width):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(width, 1, 1)), nn.Parameter(torch.zeros(width, 1, 1))

    def forward(self, x):
        return x * self.scale + self.shift


def backbone():
    return shaken(
        Stack(
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Conv2d(4, 4, 1),
            Affine(4),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16, 6),
            nn.ReLU(),
            nn.Linear(6, 3),
        )
    )


@case
def slimmed():
    """onnxslim folds a frozen norm into the convolution before it."""
    model, inputs = backbone(), {"x": torch.randn(8, 3, 4, 4)}
    export(model, inputs, "model.onnx", dynamo=False)
    slim("model.onnx", "model.onnx")
    yield from against_sources(model, inputs, ["model.onnx"], "blocks.4.shift", "blocks.4.scale blocks.4.shift")


@case
def optimised_by_onnxruntime():
    """The graphs that ONNX Runtime saves at its basic and extended levels, with folded constants and fused nodes."""
    model, inputs = backbone(), {"x": torch.randn(8, 3, 4, 4)}
    export(model, inputs, "basic.onnx", dynamo=False)
    optimise("basic.onnx", "extended.onnx", LEVEL.ORT_ENABLE_EXTENDED)
    optimise("basic.onnx", "basic.onnx")
    yield from against_sources(model, inputs, ["basic.onnx", "extended.onnx"], "blocks.4.scale", "blocks.7.bias")


@case
def unknown_formula():
    """A weight times a number that the graph no longer holds is unproved, and not called different."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.decay = nn.Parameter(torch.zeros(3, 4)), nn.Parameter(torch.zeros(3))

        def forward(self, x):
            return functional.linear(x, self.weight * 0.37) * -self.decay.exp()

    model, inputs = shaken(Model()), {"x": torch.randn(2, 5, 4)}
    export(model, inputs, "model.onnx")
    assert_agrees(model, "model.onnx", inputs)
    torch.save(model.state_dict(), "a.pt")
    torch.save(twin(model, "decay").state_dict(), "changed.pt")
    yield step("compare a.pt model.onnx", 2, "error", codes=["unproved"], says=["so weight is unproved", "parity"])
    yield step("compare changed.pt model.onnx", 1, "different", entries={"decay": {"status": "different"}})
