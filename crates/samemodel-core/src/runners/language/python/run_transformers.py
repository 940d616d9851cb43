"""Runs a transformers, PEFT or sentence-transformers folder on the CPU."""

from __future__ import annotations

import gc
import importlib
import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wire

try:
    import folder_text
    import torch
    import transformers

    import rounding
except ModuleNotFoundError as error:
    MISSING = error.name
else:
    MISSING = None
    torch.set_grad_enabled(False)

DTYPES = {"f32": "float32", "i64": "int64"}
Tensors = dict[str, wire.Raw]


def lacking(module: str | None, packages: str) -> wire.Refusal:
    install = f"{sys.executable} -m pip install {packages}"
    return wire.Refusal("no-engine", f"This Python has no {module}. Activate one that has, or run `{install}`.")


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise lacking(error.name, module.replace("_", "-")) from None


def taken(tensors: Tensors) -> dict[str, Any]:
    return {
        name: torch.frombuffer(it.data, dtype=getattr(torch, DTYPES[it.dtype])).view(it.shape)
        for name, it in tensors.items()
    }


def send(name: str, tensor: torch.Tensor) -> None:
    dtype = "f32" if tensor.is_floating_point() else "i64"
    wire.send(name, dtype, list(tensor.shape), tensor.to(getattr(torch, DTYPES[dtype])).numpy().tobytes())


def settings(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.exists() else {}


class Model:
    def __init__(self, path: str, trusts_code: bool, as_stored: bool, has_weights: bool) -> None:
        if MISSING:
            raise lacking(MISSING, "torch transformers")
        self.folder, self.trusts_code = Path(path), trusts_code
        self.model: Any = None
        self.stages = settings(self.folder / "modules.json") if has_weights else []
        self.pooling: list[Any] = []
        own = self.folder / self.stages[0]["path"] if self.stages else self.folder
        self.adapter = settings(own / "adapter_config.json") if has_weights else {}
        self.base = own if (own / "config.json").exists() else self.adapter.get("base_model_name_or_path", own)
        with self.asking_for_trust():
            self.text = folder_text.Text(own, trusts_code)
            if self.text.loaded is None and self.base != own and Path(self.base).is_dir():
                self.text = folder_text.Text(Path(self.base), trusts_code)
            self.config: Any = has_weights and transformers.AutoConfig.from_pretrained(self.base, **self.trust())
        if not trusts_code and any(not it["type"].startswith("sentence_transformers.") for it in self.stages):
            raise self.untrusted()
        is_quantized = getattr(self.config, "quantization_config", None)
        self.dtype = "auto" if as_stored or is_quantized else torch.float32

    def trust(self) -> dict[str, bool]:
        return {"trust_remote_code": self.trusts_code}

    def untrusted(self) -> wire.Refusal:
        return wire.Refusal("remote-code", "It has code of its own. Read that, then pass --trust-remote-code.")

    @contextmanager
    def asking_for_trust(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self.untrusted() if "trust_remote_code" in str(error) else error from None

    def loader(self) -> Any:
        """The class that config.json names, or the Auto class that leads to the model's own."""
        name = (self.config.architectures or [""])[0]
        own = [key for key, it in getattr(self.config, "auto_map", {}).items() if str(it).endswith(f".{name}")]
        if self.adapter.get("task_type") == "SEQ_CLS":
            return transformers.AutoModelForSequenceClassification
        if own and (self.trusts_code or not hasattr(transformers, name)):
            return getattr(transformers, max(own, key=len))
        is_causal = not name and type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_causal &= type(self.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if name and not hasattr(transformers, name):
            raise wire.Refusal("engine-limit", f"transformers {transformers.__version__} has no {name}. Upgrade it.")
        return getattr(transformers, name or ("AutoModelForCausalLM" if is_causal else "AutoModel"))

    def facts(self) -> dict[str, Any]:
        label = f"transformers {transformers.__version__}"
        if not self.config:
            return {"label": label}
        if self.stages:
            label = f"sentence-transformers {optional('sentence_transformers').__version__}"
        loader = None if self.stages else self.loader()
        generates = loader is transformers.AutoModelForCausalLM or getattr(loader, "can_generate", bool)()
        reads_ids = getattr(loader, "main_input_name", "input_ids") == "input_ids"
        text = self.config.get_text_config()
        return {
            "label": label,
            "task": "predict" if generates and reads_ids and not self.config.is_encoder_decoder else "encode",
            "vocabulary": getattr(text, "vocab_size", None),
            "settings": json.loads(text.to_json_string(use_diff=False).replace("Infinity", "1e99")),
        }

    def read(self, chats: list[dict[str, Any]], texts: list[str]) -> dict[str, Any]:
        return self.text.read(chats, texts)

    def spell(self, id: int) -> Any:
        return self.text.spell(id)

    def stops(self) -> Any:
        return self.text.stops([Path(self.base), self.folder])

    def loaded(self) -> Any:
        if self.model is None:
            with self.asking_for_trust():
                self.model = self.load_stages() if self.stages else self.load(self.loader(), self.base)
            self.kind = type(self.network())
        return self.model

    def load(self, loader: Any, path: Any, **options: Any) -> Any:
        model, outcome = loader.from_pretrained(
            path, dtype=self.dtype, output_loading_info=True, **self.trust(), **options
        )
        if random := sorted(name for name in outcome["missing_keys"] if "pooler." not in name):
            raise wire.Refusal("not-loaded", f"transformers leaves {', '.join(random[:3])} at a random start.")
        self.lacks_pooler = bool(outcome["missing_keys"])
        if self.adapter and self.base != self.folder:
            model = optional("peft").PeftModel.from_pretrained(model, self.folder).get_base_model()
        return model.eval()

    def load_stages(self) -> Any:
        library = optional("sentence_transformers")
        options = {"device": "cpu", "model_kwargs": {"dtype": self.dtype}, **self.trust()}
        model = library.SentenceTransformer(str(self.folder), **options).eval()
        self.pooling = list(model)[1:]
        return model

    def network(self) -> Any:
        return self.model[0].auto_model if self.stages else self.model

    def unload(self) -> None:
        self.model = None
        gc.collect()

    def take_weights(self, tensors: Tensors, head: str | None) -> None:
        """`tensors` are named as in the folder's files. `head` is one that the folder ties to the embedding."""
        weights = taken(tensors)
        own_head = weights.pop(head) if head else None
        model = self.load(self.kind, None, config=self.config, state_dict=weights)
        if own_head is not None and (layer := model.get_output_embeddings()) is not None:
            layer.weight = torch.nn.Parameter(own_head)
        if self.stages:
            self.loaded()[0].auto_model.load_state_dict(model.state_dict(), assign=True)
        else:
            self.model = model

    def round(self, **precision: Any) -> None:
        rounding.install(self.loaded(), **precision)

    @contextmanager
    def watching(self, watched: int) -> Iterator[None]:
        """Sends what each layer gives at the last positions of the first row."""
        depth = getattr(self.config.get_text_config(), "num_hidden_layers", None)
        stacks = [it for it in self.network().modules() if isinstance(it, torch.nn.ModuleList) and len(it) == depth]
        states: dict[Any, torch.Tensor] = {}

        def keep(layer: Any, _: Any, output: Any) -> None:
            state = output[0] if isinstance(output, tuple) else output
            if isinstance(state, torch.Tensor) and state.ndim == 3:
                states[layer] = state[0, -watched:].clone()

        hooks = [layer.register_forward_hook(keep) for stack in stacks if watched for layer in stack]
        yield
        for hook in hooks:
            hook.remove()
        for number, state in enumerate(states.values()):
            send(f"layer.{number}", state)

    def predict(self, ids: list[int], start: int, watched: int) -> None:
        model, scored = self.loaded(), len(ids) - start
        # One pass with no cache, since some kinds of rope scaling depend on the length of the pass.
        options = {"use_cache": False, "logits_to_keep": scored}
        options = {key: it for key, it in options.items() if key in inspect.signature(model.forward).parameters}
        with self.watching(watched):
            logits = model(input_ids=torch.tensor([ids]), **options).logits[0, -scored:]
        for rows in logits.split(wire.ROWS_IN_A_MESSAGE):
            send("logits", rows)

    def inputs(self, tensors: Tensors, seed: int) -> None:
        """Completes a batch of token ids, or makes up inputs of the kind that the model reads instead."""
        config, given = self.config, taken(tensors)
        self.loaded()
        wanted = inspect.signature(self.network().forward).parameters
        inputs = given if self.network().main_input_name == "input_ids" or "pixel_values" in wanted else {}
        inputs = inputs if "input_ids" in wanted else {}
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 224)
        frames = 2 * getattr(config, "max_source_positions", 64)
        shapes = {
            "pixel_values": [getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)],
            "input_features": [getattr(config, "num_mel_bins", 80), frames],
            "input_values": [4000 + 1000 * seed],
        }
        rows, generator = len(given["input_ids"]), torch.Generator().manual_seed(seed)
        if not self.stages:
            inputs |= {it: torch.randn(rows, *shapes[it], generator=generator) for it in shapes if it in wanted}
        if config.is_encoder_decoder and "decoder_input_ids" in wanted:
            inputs["decoder_input_ids"] = torch.randint(config.vocab_size, (rows, 7 + seed), generator=generator)
        if not inputs:
            raise wire.Refusal("no-inputs", f"No {self.network().main_input_name} can be made up for it.")
        for name, tensor in inputs.items():
            send(name, tensor)

    def encode(self, tensors: Tensors, texts: list[str], watched: int) -> None:
        model, inputs = self.loaded(), taken(tensors)
        inputs = {name: it.to(self.network().dtype) if it.is_floating_point() else it for name, it in inputs.items()}
        with self.watching(watched):
            outputs = model(inputs) if self.stages else model(**inputs)
        if self.stages:
            send("sentence_embedding", outputs["sentence_embedding"])
            send("last_hidden_state", outputs["token_embeddings"])
            if texts:
                send("encode", model.encode(texts, convert_to_tensor=True))
            return
        for name, output in outputs.items():
            if isinstance(output, torch.Tensor) and not (name == "pooler_output" and self.lacks_pooler):
                send(name, output)

    def pool(self, tensors: Tensors) -> None:
        features = taken(tensors)
        for stage in self.pooling:
            features = stage(features)
        if "sentence_embedding" in features:
            send("sentence_embedding", features["sentence_embedding"])


wire.serve(Model)
