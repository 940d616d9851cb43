"""What a Hugging Face folder makes of text: its prompts, its token ids and its stop tokens."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json")


class Text:
    def __init__(self, folder: Path, trusts_code: bool) -> None:
        self.trusts_code = trusts_code
        self.loaded: Any = None
        self.stored: Any = None
        if any((folder / name).exists() for name in (*VOCABULARIES, "tokenizer_config.json")):
            self.loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
        if (folder / "tokenizer.json").exists():
            self.stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            self.stored.no_padding()
            self.stored.no_truncation()

    def encode(self, text: str, adds_special: bool) -> Any:
        if self.stored:
            return self.stored.encode(text, add_special_tokens=adds_special).ids
        return self.loaded.encode(text, add_special_tokens=adds_special)

    def prompt(self, chat: dict[str, Any]) -> dict[str, Any]:
        if not self.loaded.chat_template:
            return {"refused": "it has no chat template"}
        options = {"tools": chat.get("tools"), **chat.get("chat_template_kwargs", {})}
        try:
            text = self.loaded.apply_chat_template(
                chat["messages"], add_generation_prompt=True, tokenize=False, **options
            )
        except Exception as error:  # noqa: BLE001 (a template can fail in any way)
            return {"refused": str(error)}
        return {"rendered": {"text": text, "ids": self.encode(text, False)}}

    def read(self, chats: list[dict[str, Any]], texts: list[str]) -> dict[str, Any]:
        if self.loaded is None:
            return {}
        return {
            "prompts": [self.prompt(chat) for chat in chats],
            "ids": [self.encode(text, True) for text in texts],
            "loaded_ids": [self.loaded.encode(text) for text in texts],
        }

    def spell(self, id: int) -> Any:
        return self.loaded and self.loaded.decode([id])

    def stops(self, folders: list[Path]) -> dict[str, Any] | None:
        """generate() reads config.json only where there is no generation_config.json."""
        files = (folder / name for name in ("generation_config.json", "config.json") for folder in folders)
        if (file := next(filter(Path.exists, files), None)) is None:
            return None
        if file.name == "config.json":
            config = transformers.AutoConfig.from_pretrained(file.parent, trust_remote_code=self.trusts_code)
            ids = transformers.GenerationConfig.from_model_config(config).eos_token_id
        else:
            ids = json.loads(file.read_bytes()).get("eos_token_id")
        stated = [ids] if isinstance(ids, int) else ids or []
        return {"stated": stated, "end_of_text": getattr(self.loaded, "eos_token_id", None)}
