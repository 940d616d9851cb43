"""Merges of adapters into transformers folders, held against the model that PEFT loads from base and adapter."""

import re

import peft
import torch
from safetensors.torch import load_file

from family_kit import PICTURE, SENTENCES, causal, edited, gives, llava
from kit import FAILS, case, step
from loader_kit import export, save_adapter


def adapt(base, **settings):
    """Save a base and a trained adapter, and give the model that PEFT loads from the two."""
    export(base, "base")
    tuned = peft.get_peft_model(type(base).from_pretrained("base"), peft.LoraConfig(r=2, lora_alpha=3, **settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    save_adapter(tuned, "adapter", save_embedding_layers=False)
    return peft.PeftModel.from_pretrained(type(base).from_pretrained("base"), "adapter").eval()


def merge(base, folder, **misread):
    """PEFT's own merge, or that of a program which misreads these settings of the adapter."""
    config = peft.LoraConfig.from_pretrained("adapter")
    vars(config).update(misread)
    export(peft.PeftModel.from_pretrained(base, "adapter", config=config).merge_and_unload(), folder)


def merges(base, settings, inputs=SENTENCES, **faults):
    """A fault is the tensor to blame, with misread settings or a change to the merged tensors."""
    tuned, auto = adapt(base, **settings), type(base)
    merge(auto.from_pretrained("base"), "merged")
    assert gives("merged", tuned, inputs, auto) == "same"
    yield step("compare base merged --adapter adapter", 0, "equivalent")
    for folder, (culprit, fault) in faults.items():
        if callable(fault):
            edited("merged", folder, fault)
        else:
            merge(auto.from_pretrained("base"), folder, **fault)
        assert gives(folder, tuned, inputs, auto) == "other"
        line = f"compare base {folder} --adapter adapter"
        yield step(line, 1, "different", counts={"missing": 0, "extra": 0}, says=[culprit])


def unmerged(pattern):
    def change(state):
        stale = {name: value for name, value in load_file("base/model.safetensors").items() if re.search(pattern, name)}
        assert stale and set(stale) <= set(state)
        return state | stale

    return change


@case
def tied_embedding():
    """The adapter changes the embedding and not the head, so PEFT's own merge, still tied, is another model."""
    base = causal("llama", tie_word_embeddings=True)
    tuned, auto = adapt(base, target_modules=["embed_tokens"]), type(base)
    merge(auto.from_pretrained("base"), "merged")
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.detach().clone())
    base.config.tie_word_embeddings = False
    merge(base, "untied")
    assert [gives(folder, tuned, auto=auto) for folder in ("untied", "merged")] == ["same", "other"]
    yield step("compare base merged --adapter adapter", 1, FAILS, says=["lm_head|tie"])
    yield step("compare base untied --adapter adapter", 0, "equivalent")


@case
def dora():
    """DoRA rescales each row to a trained magnitude, which a merge as plain LoRA leaves out."""
    settings = {"target_modules": ["q_proj", "down_proj"], "use_dora": True}
    yield from merges(causal("llama"), settings, plain=("down_proj", {"use_dora": False}))


@case
def scales():
    """rsLoRA divides alpha by the root of the rank, and patterns give single modules their own rank and alpha."""
    settings = {
        "target_modules": ["q_proj", "v_proj"],
        "use_rslora": True,
        "rank_pattern": {"v_proj": 4},
        "alpha_pattern": {r"^model\.layers\.1\.self_attn\.q_proj": 9},
    }
    faults = {"linear": ("v_proj", {"use_rslora": False}), "uniform": (r"1\.self_attn\.q_proj", {"alpha_pattern": {}})}
    yield from merges(causal("llama", num_hidden_layers=2), settings, **faults)


@case
def modules_to_save():
    """The adapter holds whole trained copies of the head and the norms, which replace the base's."""
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}
    faults = {folder: (it, unmerged(it)) for folder, it in {"head": "lm_head", "norm": r"1\.input_layernorm"}.items()}
    yield from merges(causal("llama", num_hidden_layers=2), settings, **faults)


@case
def llava_names():
    """The adapter names modules as the loaded LLaVA does, and both folders keep the older names."""
    settings = {"target_modules": ["q_proj", "v_proj"]}
    yield from merges(llava(), settings, PICTURE, blind=("vision_tower", unmerged("vision_tower")))


@case
def fused_experts():
    """target_parameters adapts the fused experts, which both folders store one by one."""
    settings = {
        "target_modules": ["q_proj"],
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    }
    yield from merges(causal("mixtral", num_local_experts=3), settings, partial=("experts", unmerged(r"experts\.2\.")))
