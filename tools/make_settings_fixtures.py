"""Makes the packages that the settings tests read, as two generations of transformers save them.

Run it with transformers 4.44 to write `old/`, then with transformers 5 to load those and save them again as `new/`.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import transformers

FIXTURES = Path(__file__).resolve().parents[1] / "crates/samemodel-core/src/settings/fixtures"
TEMPLATE = "{% for message in messages %}<|turn|>{{ message.content }}\n{% endfor %}"


def bpe_files(scratch: Path, *special: str) -> tuple[str, str]:
    tokens = ["a", "b", "c", "Ġ", "ab", "abc", *special]
    (scratch / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    (scratch / "merges.txt").write_text("#version: 0.2\na b\nab c\n")
    return str(scratch / "vocab.json"), str(scratch / "merges.txt")


def bert(scratch: Path) -> list[Any]:
    (scratch / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\ndog\n##s\n")
    config = transformers.BertConfig(id2label={0: "no", 1: "yes"}, label2id={"no": 0, "yes": 1})
    return [config, transformers.BertTokenizer(str(scratch / "vocab.txt"), model_max_length=32)]


def llama(scratch: Path) -> list[Any]:
    scaling = {"type": "linear", "factor": 2.0}
    config = transformers.LlamaConfig(hidden_size=64, rope_theta=5e5, rope_scaling=scaling, torch_dtype="bfloat16")
    tokenizer = transformers.GPT2TokenizerFast(*bpe_files(scratch, "<|endoftext|>"), chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|turn|>"]})
    return [config, tokenizer, transformers.GenerationConfig(eos_token_id=[6, 7], do_sample=True, temperature=0.6)]


def t5(_: Path) -> list[Any]:
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.5), ("▁cat", -3.25)]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 2))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    config = transformers.T5Config(feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    return [config, transformers.T5TokenizerFast(tokenizer_object=backend, extra_ids=0)]


def clip(_: Path) -> list[Any]:
    return [transformers.CLIPConfig(text_config={"hidden_size": 16}), transformers.CLIPImageProcessor(size=32)]


def save_old() -> None:
    for make in (bert, llama, t5, clip):
        with tempfile.TemporaryDirectory() as scratch:
            for part in make(Path(scratch)):
                part.save_pretrained(FIXTURES / "old" / make.__name__)


def save_new() -> None:
    loaders: dict[str, Any] = {
        "config.json": transformers.AutoConfig,
        "generation_config.json": transformers.GenerationConfig,
        "tokenizer_config.json": transformers.AutoTokenizer,
        "preprocessor_config.json": transformers.CLIPImageProcessorPil,
    }
    for old in (FIXTURES / "old").iterdir():
        for file, loader in loaders.items():
            if (old / file).exists():
                loader.from_pretrained(old).save_pretrained(FIXTURES / "new" / old.name)


if __name__ == "__main__":
    is_old = transformers.__version__.startswith("4.")
    shutil.rmtree(FIXTURES / ("old" if is_old else "new"), ignore_errors=True)
    (save_old if is_old else save_new)()
