"""Small real packages, and all that their own library makes of one."""

from collections.abc import Callable
from dataclasses import dataclass

import diffusers
import numpy as np
import peft
import sentence_transformers
import tokenizers
import torch
import transformers as tf
from sentence_transformers.sentence_transformer import modules

TEXTS = ["the cat sat on the mat", "A Dog ran,  12 times", " ﬁne café 2021\n"]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 4, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}


class NotLoadedError(Exception):
    """The library left a weight at its random start."""


@dataclass
class Subject:
    save: Callable
    #: From a folder to its outputs and its settings as loaded.
    run: Callable


def shaken(model):
    """No norm stays at one and no bias at zero, so a weight that is not loaded shows in the outputs."""
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    return model.eval()


def loaded(cls, folder, **options):
    model, info = cls.from_pretrained(folder, output_loading_info=True, **options)
    if info["missing_keys"]:
        raise NotLoadedError(info["missing_keys"])
    return model.eval()


def byte_pairs():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=48, special_tokens=[*special.values()], show_progress=False)
    backend.train_from_iterator(TEXTS, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def word_pieces():
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat sat on mat a dog ran , 12 time ##s cafe 20 ##21".split()  # noqa: SIM905
    return tf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


def settings_of(*configs):
    return [
        {key: it for key, it in config.to_dict().items() if not key.startswith(("_", "transformers_"))}
        for config in configs
    ]


def text_model(auto, kind, tokenizer, shard_size="1GB", **sizes):
    def save(folder):
        model = shaken(auto.from_config(tf.AutoConfig.for_model(kind, **sizes)))
        if model.can_generate():
            model.generation_config.repetition_penalty = 1.3
        model.save_pretrained(folder, max_shard_size=shard_size)
        tokenizer().save_pretrained(folder)

    def run(folder):
        model, reader = loaded(auto, folder), tf.AutoTokenizer.from_pretrained(folder)
        batch = reader(TEXTS, padding=True, return_tensors="pt")
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
        decoder = {"decoder_input_ids": batch["input_ids"]} if kind == "t5" else {}
        outputs = [batch["input_ids"], reader.batch_decode(batch["input_ids"]), model(**inputs, **decoder)[0]]
        if reader.chat_template:
            outputs.append(reader.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False))
        settings = [*settings_of(model.config), reader.special_tokens_map, reader.model_max_length]
        if not model.can_generate():
            return outputs, settings
        outputs.append(model.generate(**inputs, max_new_tokens=3))
        return outputs, settings + settings_of(model.generation_config)

    return Subject(save, run)


def save_vit(folder):
    config = tf.ViTConfig(**SIZES, image_size=8, patch_size=4, num_labels=3)
    shaken(tf.ViTForImageClassification(config)).save_pretrained(folder)
    tf.ViTImageProcessorPil(size={"height": 8, "width": 8}, image_mean=[0.4, 0.5, 0.6]).save_pretrained(folder)


def run_vit(folder):
    model, processor = (
        loaded(tf.AutoModelForImageClassification, folder),
        tf.ViTImageProcessorPil.from_pretrained(folder),
    )
    image = np.random.default_rng(0).integers(0, 256, (11, 13, 3), dtype=np.uint8)
    logits = model(**processor(image, return_tensors="pt")).logits
    return [logits, list(model.config.id2label.values())], settings_of(model.config, processor)


def save_pipeline(folder):
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    sizes = {"block_out_channels": [4, 4], "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2}
    unet = shaken(diffusers.UNet2DModel(sample_size=4, **blocks, **sizes))
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(beta_end=0.03)).save_pretrained(folder)


def run_pipeline(folder):
    loaded(diffusers.UNet2DModel, folder / "unet", low_cpu_mem_usage=False)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    image = pipeline(num_inference_steps=2, output_type="np").images
    parts = pipeline.unet.config, pipeline.scheduler.config
    settings = [
        {key: list(it) if isinstance(it, tuple) else it for key, it in part.items() if key[0] != "_"} for part in parts
    ]
    return [torch.from_numpy(image), pipeline.unet(torch.ones(1, 3, 4, 4), 3).sample], settings


def save_sentences(folder):
    base = folder.with_name("encoder")
    shaken(tf.BertModel(tf.BertConfig(**SIZES))).save_pretrained(base)
    word_pieces().save_pretrained(base)
    stages = [modules.Transformer(str(base)), modules.Pooling(8), shaken(modules.Dense(8, 4)), modules.Normalize()]
    sentence_transformers.SentenceTransformer(modules=stages, device="cpu").save(str(folder), create_model_card=False)


def run_sentences(folder):
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    return [model.encode(TEXTS, convert_to_tensor=True)], [repr(model), *settings_of(model[0].auto_model.config)]


def adapters_base():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return shaken(tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)))


def save_adapter(folder):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(adapters_base(), config).save_pretrained(folder)


def run_adapter(folder):
    model = peft.PeftModel.from_pretrained(adapters_base(), folder).eval()
    return [model(torch.tensor([[1, 5, 9, 3]])).logits], settings_of(model.peft_config["default"])


CAUSAL = tf.AutoModelForCausalLM
SUBJECTS = {
    "llama": text_model(CAUSAL, "llama", byte_pairs, **DECODER),
    "qwen2-tied-in-shards": text_model(CAUSAL, "qwen2", byte_pairs, "2KB", **DECODER, tie_word_embeddings=True),
    "gemma2": text_model(CAUSAL, "gemma2", byte_pairs, **DECODER, sliding_window=3),
    "mixtral": text_model(CAUSAL, "mixtral", byte_pairs, **DECODER, num_local_experts=3),
    "gpt2": text_model(CAUSAL, "gpt2", byte_pairs, vocab_size=64, n_embd=8, n_layer=2, n_head=2, eos_token_id=1),
    "bert": text_model(tf.AutoModelForMaskedLM, "bert", word_pieces, **SIZES),
    "t5": text_model(
        tf.AutoModelForSeq2SeqLM,
        "t5",
        byte_pairs,
        **{"vocab_size": 64, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2},
        decoder_start_token_id=0,
    ),
    "vit": Subject(save_vit, run_vit),
    "pipeline": Subject(save_pipeline, run_pipeline),
    "sentences": Subject(save_sentences, run_sentences),
    "adapter": Subject(save_adapter, run_adapter),
}
