"""A tiny Llama and a tiny sentence encoder, as folders, as GGUF files and as ONNX files."""

import json

import gguf
import sentence_transformers as st
import tokenizers as tk
import torch
import transformers as tf

TEMPLATE = "{% for it in messages %}<turn>{{ it.role }}: {{ it.content or '' }}</s>{% endfor %}<turn>assistant:"
SPECIAL = ["<s>", "</s>", "<turn>"]
HEADS, KEY_HEADS, LAYERS, WIDTH, CONTEXT = 4, 2, 2, 64, 512


def shaken(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm.weight" in name.lower()), 0.15)
    return model.eval()


def save_llama(folder):
    tokenizer = tk.Tokenizer(tk.models.BPE())
    tokenizer.pre_tokenizer = tk.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tk.decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": tk.pre_tokenizers.ByteLevel.alphabet()}
    texts = ["the rain in 2012 and the other rain in 1234"] * 3
    tokenizer.train_from_iterator(texts, tk.trainers.BpeTrainer(vocab_size=272, show_progress=False, **options))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(folder)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "max_position_embeddings": CONTEXT, "vocab_size": 272}
    depth = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    model = shaken(tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, **depth, bos_token_id=0, eos_token_id=1)))
    model.save_pretrained(folder)
    return model


def save_gguf(model, folder, path, kind="F32", metadata=(), is_permuted=True):
    """As llama.cpp's converter writes it. `metadata` replaces keys."""
    stored = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(stored["vocab"], key=stored["vocab"].get)
    sizes = {"block_count": LAYERS, "context_length": CONTEXT, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    attention = {"head_count": HEADS, "head_count_kv": KEY_HEADS, "layer_norm_rms_epsilon": 1e-6}
    vocabulary = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "bos_token_id": 0, "eos_token_id": 1}
    vocabulary |= {"token_type": [3 if it in SPECIAL else 1 for it in tokens], "add_bos_token": False}
    vocabulary |= {"merges": [" ".join(pair) for pair in stored["merges"]]}
    groups = {"llama.": sizes, "llama.attention.": attention, "tokenizer.ggml.": vocabulary}
    keys = {prefix + key: value for prefix, group in groups.items() for key, value in group.items()}
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (keys | {"tokenizer.chat_template": TEMPLATE} | dict(metadata)).items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    for name, values in model.state_dict().items():
        if is_permuted and name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 2, WIDTH // HEADS // 2, WIDTH).swapaxes(1, 2).reshape(values.shape)
        own = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values.numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class WithCache(torch.nn.Module):
    def __init__(self, model, forgets):
        super().__init__()
        self.model, self.forgets = model, forgets

    def forward(self, ids, mask, positions, *past):
        cache = tf.DynamicCache(zip(past[::2], past[1::2], strict=True))
        allowed = (torch.arange(mask.shape[1]) <= positions[..., None]) & mask[:, None].bool()
        bias = torch.where(allowed, 0.0, -1e30)[:, None]
        logits = self.model(ids, attention_mask=bias, position_ids=positions, past_key_values=cache).logits
        return logits, *(it * (1 - self.forgets) for layer in cache.layers for it in (layer.keys, layer.values))


def save_decoder(model, path, forgets=False):
    """With optimum's names. One that `forgets` is right on a prompt, and wrong from its cache."""
    parts = [f"{layer}.{part}" for layer in range(model.config.num_hidden_layers) for part in ("key", "value")]
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{it}" for it in parts)]
    heads = model.config.num_attention_heads
    shape = 1, getattr(model.config, "num_key_value_heads", heads), 2, model.config.hidden_size // heads
    example = torch.tensor([[5, 6, 7]]), torch.ones(1, 5).long(), torch.tensor([[2, 3, 4]])
    axes = {name: {2: "past"} if "past" in name else {1: "all" if "mask" in name else "length"} for name in inputs}
    model.set_attn_implementation("eager")
    torch.onnx.export(
        WithCache(model, forgets).eval(),
        (*example, *(torch.randn(shape) for _ in parts)),
        path,
        input_names=inputs,
        output_names=["logits", *(f"present.{it}" for it in parts)],
        dynamic_axes=axes,
        dynamo=False,
    )
    return path


def save_encoder(folder, pooling="mean"):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz", "the", "and", "of"]
    tokens += [f"##{it}" for it in "abcdefghijklmnopqrstuvwxyz"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shaken(tf.BertModel(tf.BertConfig(vocab_size=len(tokens), **sizes))).save_pretrained(folder)
    tf.BertTokenizer(vocab={token: id for id, token in enumerate(tokens)}).save_pretrained(folder)
    stages = st.sentence_transformer.modules
    st.SentenceTransformer(modules=[stages.Transformer(str(folder)), stages.Pooling(16, pooling)]).save(str(folder))
    return folder


class Encoder(torch.nn.Module):
    def __init__(self, model, reads_mask):
        super().__init__()
        self.model, self.reads_mask = model, reads_mask

    def forward(self, ids, mask):
        return self.model(ids, (mask - 1.0)[:, None, None] * (1e30 * self.reads_mask)).last_hidden_state


def save_encoder_graph(folder, path, reads_mask=True):
    model, names = tf.BertModel.from_pretrained(folder, attn_implementation="eager"), ["input_ids", "attention_mask"]
    options = {"input_names": names, "output_names": ["last_hidden_state"], "dynamo": False}
    example, axes = (torch.tensor([[2, 7, 3]]), torch.tensor([[1, 1, 0]])), {0: "batch", 1: "length"}
    torch.onnx.export(
        Encoder(model, reads_mask).eval(), example, path, dynamic_axes=dict.fromkeys(names, axes), **options
    )
    return path
