"""LoRA merges, made by PEFT itself."""

from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from kit import (
    as_saved_on_windows,
    case,
    differs,
    edit_json,
    equivalent,
    identical,
    save_st,
    step,
    with_folder,
    without,
)

MERGE = "compare base.safetensors merged.safetensors --adapter adapter"
CONFIG = "adapter/adapter_config.json"


def base_model():
    def block():
        return nn.ModuleDict({"q": nn.Linear(6, 6), "v": nn.Linear(6, 4)})

    layers = {
        "embed": nn.Embedding(7, 6),
        "layers": nn.ModuleList(block() for _ in range(2)),
        "c_attn": Conv1D(6, 6),
        "conv1d": nn.Conv1d(2, 3, 2),
        "conv": nn.Conv2d(2, 3, 2),
        "pointwise": nn.Conv2d(2, 3, 1),
        "head": nn.Linear(6, 2),
    }
    return nn.ModuleDict(layers)


def merge(targets=("q", "v"), dtype=torch.float32, **options):
    """Write a base, an adapter with every trainable value moved as by training, and PEFT's merge of the two."""
    base = base_model().to(dtype)
    save_st(base.state_dict(), "base.safetensors")
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(targets), **options))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.3 * torch.randn_like(parameter)
    tuned.save_pretrained("adapter", save_embedding_layers=False)
    Path("adapter/README.md").unlink()
    merged = tuned.merge_and_unload().state_dict()
    save_st(merged, "merged.safetensors")
    return merged


def proved(*changed):
    """The merge passes, and the base offered in its place fails on exactly the tensors that the adapter changes."""
    yield step(MERGE, 0, "equivalent", entries=dict.fromkeys(changed, equivalent("adapter")))
    line = MERGE.replace("merged", "base")
    yield step(line, 1, "different", counts={"different": len(changed)}, says=["not applied"])


def fails_without(code="different", **settings):
    """The same merge fails under a copy of the adapter with other settings, so those settings were read."""
    factors = "adapter_model.safetensors"
    with_folder(f"other/{factors}").write_bytes(Path("adapter", factors).read_bytes())
    Path("other/adapter_config.json").write_text(Path(CONFIG).read_text())
    edit_json("other/adapter_config.json", lambda config: config.update(settings))
    return step(MERGE.replace("--adapter adapter", "--adapter other"), 1, "different", codes=[code])


def dora_proved(targets, changed, dtype=torch.float32, **options):
    """PEFT's merge passes, and its merge of the same factors without the magnitudes fails."""
    merged = merge(targets, dtype, use_dora=True, **options)
    base = base_model().to(dtype)
    base.load_state_dict(safetensors.torch.load_file("base.safetensors"))
    config = peft.LoraConfig.from_pretrained("adapter")
    config.use_dora = False
    plain = peft.PeftModel.from_pretrained(base, "adapter", config=config).merge_and_unload().state_dict()
    assert not any(torch.allclose(plain[name], merged[name], atol=0.02) for name in changed)
    save_st(plain, "plain.safetensors")
    yield from proved(*changed)
    line, entries = MERGE.replace("merged", "plain"), dict.fromkeys(changed, differs())
    yield step(line, 1, "different", counts={"different": len(changed)}, entries=entries)


QV = [f"layers.{n}.{part}.weight" for n in range(2) for part in "qv"]


@case
def lora_merge():
    """PEFT's own merge is proved; the untouched base offered as the merge is not."""
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
        )
    )
    base.save_pretrained("base")
    tuned = peft.get_peft_model(
        base, peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )
    tuned.save_pretrained("adapter")
    Path("adapter/README.md").unlink()
    tuned.merge_and_unload().save_pretrained("merged")
    yield step("compare base merged --adapter adapter", 0, "equivalent")
    yield step("compare base base --adapter adapter", 1, "different", counts={"different": 2}, says=["not applied"])


@case
def faulty_merges():
    """A small error in a merged tensor, a change in an untouched one, and a layer that was left out."""
    merged = merge()
    base = safetensors.torch.load_file("base.safetensors")
    faults = {
        "layers.0.q.weight": merged["layers.0.q.weight"] + 1e-4 * torch.eye(6),
        "head.weight": merged["head.weight"].nextafter(torch.tensor(9.0)),
        "layers.1.v.weight": base["layers.1.v.weight"],
    }
    save_st(merged | faults, "faulty.safetensors")
    yield from proved(*QV)
    entries = dict.fromkeys(faults, differs())
    yield step(MERGE.replace("merged", "faulty"), 1, "different", counts={"different": 3}, entries=entries)


@case
def rank_stabilised():
    """rsLoRA divides alpha by the rank's square root."""
    merge(use_rslora=True)
    yield from proved(*QV)
    yield fails_without(use_rslora=False)


@case
def rank_and_alpha_patterns():
    """Patterns are regular expressions that match the end of a module's name."""
    merge(rank_pattern={"v": 3, "layers.1.q": 1}, alpha_pattern={r"^layers\.[0]\.(q|v)": 11})
    yield from proved(*QV)
    yield fails_without(alpha_pattern={})


@case
def fan_in_fan_out():
    """GPT-2's Conv1D holds its matrix transposed. This one is square, so only the setting tells."""
    merge(["c_attn"], fan_in_fan_out=True)
    yield from proved("c_attn.weight")
    yield fails_without("unrelated", fan_in_fan_out=False)


@case
def embedding():
    """An embedding's factors have other names, and their product is transposed."""
    merge(["embed"])
    yield from proved("embed.weight")


@case
def convolutions():
    """Kernels of one and two dimensions, and the 1 by 1 kernel that PEFT treats on its own."""
    merge(["conv1d", "conv", "pointwise"])
    yield from proved("conv1d.weight", "conv.weight", "pointwise.weight")


@case
def modules_to_save():
    """A module that was trained whole replaces the base's."""
    merge(modules_to_save=["head"])
    yield from proved(*QV, "head.weight", "head.bias")


@case
def trained_biases():
    """With bias="lora_only" the adapter carries the new biases of its layers."""
    merge(bias="lora_only")
    yield from proved(*QV, *(name.replace("weight", "bias") for name in QV))


@case
def half_precision_base():
    """A merge into bf16 differs from the exact sum by bf16's rounding, and by no more."""
    merged = merge(dtype=torch.bfloat16)
    save_st(merged | {QV[0]: merged[QV[0]] * 1.0625}, "faulty.safetensors")
    yield from proved(*QV)
    yield step(MERGE.replace("merged", "faulty"), 1, "different", counts={"different": 1})


@case
def dora():
    """DoRA rescales each row to a trained magnitude, which a merge as plain LoRA leaves out."""
    yield from dora_proved(("q", "v"), QV)


@case
def dora_fan_in_fan_out():
    """In GPT-2's Conv1D the magnitudes belong to the columns. This one is square, so only the setting tells."""
    yield from dora_proved(["c_attn"], ["c_attn.weight"], fan_in_fan_out=True)


@case
def dora_convolutions():
    """A kernel has one magnitude for each output channel."""
    targets = ["conv1d", "conv", "pointwise"]
    yield from dora_proved(targets, [f"{name}.weight" for name in targets])


@case
def dora_half_precision():
    """The rounding of a DoRA merge into bf16 does not hide a merge as plain LoRA."""
    yield from dora_proved(("q", "v"), QV, dtype=torch.bfloat16)


@case
def unknown_variant_is_refused():
    """A variant that is not computed is named, and gives no verdict."""
    merge(lora_bias=True)
    yield step(MERGE, 2, "error", says=["lora_bias"])


@case
def adapter_of_another_model():
    """Factors for a layer that the base lacks are never dropped in silence."""
    merged = merge()
    for file, state in {"base": safetensors.torch.load_file("base.safetensors"), "merged": merged}.items():
        save_st({name: value.clone() for name, value in without(state, QV[3]).items()}, f"short-{file}.safetensors")
    line = "compare short-base.safetensors short-merged.safetensors --adapter adapter"
    yield step(line, [1, 2], says=[r"layers\.1\.v"])
    yield step(MERGE.replace("--adapter adapter", "--adapter nowhere"), 2, "error", says=["nowhere"])


@case
def adapter_folder_as_a_model():
    """An adapter is itself a model, in either format."""
    merge()
    factors = safetensors.torch.load_file("adapter/adapter_model.safetensors")
    torch.save(factors, with_folder("old/adapter_model.bin"))
    Path("old/adapter_config.json").write_text(Path(CONFIG).read_text())
    as_saved_on_windows("old/adapter_config.json")
    yield identical(8, "compare old adapter")
    yield step("check adapter", 0, "sound")
    yield step(MERGE.replace("--adapter adapter", "--adapter old"), 0, "equivalent")


@case
def faint_adapter():
    """An update below the precision of another tensor's dtype, or of one step of its own, must still be applied."""
    for dtype, size in ((torch.float32, 1e-4), (torch.bfloat16, 2e-3)):
        name = str(dtype).removeprefix("torch.")
        base = nn.ModuleDict({"q": nn.Linear(16, 16, bias=False), "other": nn.Linear(4, 4, bias=False)}).to(dtype)
        base["q"].weight.data.uniform_(0.5, 1)
        base["other"].bfloat16()
        save_st(base.state_dict(), f"{name}.safetensors")
        tuned = peft.get_peft_model(base, peft.LoraConfig(r=1, lora_alpha=1, target_modules=["q"]))
        tuned.q.lora_A["default"].weight.data.fill_(1)
        tuned.q.lora_B["default"].weight.data.fill_(size)
        tuned.save_pretrained(name)
        Path(name, "README.md").unlink()
        save_st(tuned.merge_and_unload().state_dict(), f"{name}-merged.safetensors")
        line = f"compare {name}.safetensors {{}}.safetensors --adapter {name} --allow-cast"
        yield step(line.format(f"{name}-merged"), 0, "equivalent")
        yield step(line.format(name), 1, "different", says=["not applied"])
    save_st({}, "empty/adapter_model.safetensors")
    Path("empty/adapter_config.json").write_bytes(Path("float32/adapter_config.json").read_bytes())
    yield step("compare float32.safetensors float32.safetensors --adapter empty", 2, "error", codes=["adapter"])


@case
def tied_base():
    """Saving the head or the embedding of a tied model parts the two in the merge."""
    config = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    for module in ("lm_head", "embed_tokens"):
        base = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**config, num_attention_heads=2, tie_word_embeddings=True)
        )
        base.save_pretrained(f"{module}/base")
        tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=[module]))
        for parameter in filter(lambda it: it.requires_grad, tuned.parameters()):
            parameter.data += torch.randn_like(parameter)
        tuned.save_pretrained(f"{module}/adapter")
        Path(module, "adapter/README.md").unlink()
        tuned.merge_and_unload().save_pretrained(f"{module}/merged")
        yield step(f"compare {module}/base {module}/merged --adapter {module}/adapter", 0, "equivalent")
