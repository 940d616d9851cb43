"""The names and layouts that transformers converts by itself as it loads a folder."""

import re

import torch
import transformers as tf
from safetensors.torch import load_file

from family_kit import PICTURE, PIXELS, SENTENCES, TEXT, VISION, causal, edited, exchange, gives, llava
from kit import FAILS, case, save_st, step
from loader_kit import IDS, edit, export, shaken, twin


def converted_on_loading(model, inputs, culprit, **faults):
    """A state_dict against the folder that its own library wrote, and against that folder's faulty twins."""
    torch.save(model.state_dict(), "state.pt")
    export(model, "export")
    assert set(load_file("export/model.safetensors")) - set(model.state_dict())
    assert gives("export", model, inputs) == "same"
    yield step("compare state.pt export", 0, "equivalent", counts={"missing": 0, "extra": 0})
    yield step("check export", 0, "sound")
    for folder, change in faults.items():
        edited("export", folder, change)
        assert gives(folder, model, inputs) == "other"
        yield step(f"compare state.pt {folder}", 1, "different", counts={"missing": 0, "extra": 0}, says=[culprit])


@case
def mixtral_experts():
    """The state_dict fuses the experts, and the folder stores w1, w2 and w3 for each. Their order matters."""
    faults = {"experts": exchange("experts.1.", "experts.2."), "halves": exchange(".w1.", ".w3.")}
    yield from converted_on_loading(causal("mixtral", num_local_experts=4), SENTENCES, "experts", **faults)


@case
def qwen_moe_experts():
    """Twelve experts are fused in the order of their numbers, not of their names as text."""
    sizes = {"moe_intermediate_size": 4, "shared_expert_intermediate_size": 4}
    model = causal("qwen2_moe", num_experts=12, num_experts_per_tok=4, **sizes)
    order = sorted(map(str, range(12)))

    def as_text(state):
        return {re.sub(r"(?<=\.experts\.)\d+", lambda n: order[int(n[0])], name): v for name, v in state.items()}

    yield from converted_on_loading(model, SENTENCES, "experts", sorted=as_text)


@case
def experts_in_both_layouts():
    """transformers writes experts fused or one by one, and loads either as the same model."""
    model = causal("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=4)
    export(model, "split")
    model.save_pretrained("fused", save_original_format=False)
    name = "model.layers.0.mlp.experts.down_proj"
    edited("fused", "rolled", lambda state: state | {name: state[name].roll(1, 0)})
    assert [gives(folder, model) for folder in ("split", "fused", "rolled")] == ["same", "same", "other"]
    yield step("compare split fused", 0, "equivalent")
    yield step("compare fused split", 0, "equivalent")
    yield step("check fused", 0, "sound")
    yield step("compare split rolled", 1, "different", says=["down_proj"])


@case
def square_experts_in_the_old_layout():
    """Qwen3-VL's loader transposes experts of the old layout only where their shape shows it, so not square ones."""
    vision = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 2}
    vision |= {"out_hidden_size": 8, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    for name, inner, outcome in (("oblong", 12, "same"), ("square", 8, "other")):
        text = TEXT | {"moe_intermediate_size": inner, "num_experts": 2, "num_experts_per_tok": 1, "head_dim": 8}
        config = tf.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
        model = shaken(tf.Qwen3VLMoeForConditionalGeneration(config))
        model.save_pretrained(name, save_original_format=False)
        twin(name, f"{name}-old", {key: v.mT if ".experts." in key else v for key, v in model.state_dict().items()})
        assert (gives(name, model), gives(f"{name}-old", model)) == ("same", outcome)
    for flag in ("--write-rules", "--rules"):
        line = f"compare square square-old {flag} rules.toml"
        yield step(line, 1, "different", codes=["transposed"], says=["down_proj"], never_says=["Proposed rule"])
    yield step("compare oblong oblong-old", 0, "equivalent")


@case
def llava_names():
    """LLaVA's folder keeps older names than its state_dict. Projections of one shape must not change places."""
    crossed = exchange(*(f"encoder.layers.0.self_attn.{part}_proj.weight" for part in "qk"))
    yield from converted_on_loading(llava(), PICTURE, "[qk]_proj", crossed=crossed)


@case
def qwen2_vl_names():
    """Qwen2-VL's folder has `visual` and `model` where its state_dict has `model.visual` and `model.language_model`."""
    rope = {"rope_type": "default", "mrope_section": [1, 1, 1]}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 12, "mlp_ratio": 1, "num_heads": 2, "patch_size": 2}
    config = tf.Qwen2VLConfig(
        text_config=TEXT | {"hidden_size": 12, "num_hidden_layers": 2, "rope_parameters": rope},
        vision_config=vision | {"spatial_merge_size": 1, "temporal_patch_size": 1},
        image_token_id=31,
        video_token_id=30,
        vision_start_token_id=29,
        vision_end_token_id=28,
    )
    model = shaken(tf.Qwen2VLForConditionalGeneration(config))
    yield from converted_on_loading(model, SENTENCES, "mlp", layers=exchange("layers.0.mlp.", "layers.1.mlp."))


@case
def vit_names():
    """ViT's folder says query, key and value where its state_dict says q_proj, k_proj and v_proj."""
    model = shaken(tf.ViTForImageClassification(tf.ViTConfig(**VISION)))
    yield from converted_on_loading(model, PIXELS, "key|value|[kv]_proj", crossed=exchange(".key.", ".value."))


@case
def t5_head_alias():
    """In an mT5 whose `shared` is its head, the loader fills a dropped encoder embedding from the head."""
    config = tf.MT5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_decoder_layers=1, num_heads=2)
    model = shaken(tf.MT5ForConditionalGeneration(config))
    config.architectures = [type(model).__name__]
    body = {name: v for name, v in model.state_dict().items() if not re.search("shared|embed_tokens|lm_head", name)}
    embed, head = torch.randn(16, 8), torch.randn(16, 8)
    layouts = {
        "source": {"shared": head, "encoder.embed_tokens": embed, "decoder.embed_tokens": embed},
        "honest": {"decoder.embed_tokens": embed},
        "aliased": {"shared": head, "decoder.embed_tokens": embed},
        "usual": {"shared": embed},
    }
    for folder, tables in layouts.items():
        config.save_pretrained(folder)
        edit(f"{folder}/config.json", tie_word_embeddings=False)
        state = body | {f"{name}.weight": value for name, value in (tables | {"lm_head": head}).items()}
        if folder == "source":  # A pickle keeps shared storage.
            torch.save(state, "source/pytorch_model.bin")
        else:
            save_st(state, f"{folder}/model.safetensors")
    source, inputs = type(model).from_pretrained("source"), {"input_ids": IDS, "decoder_input_ids": IDS}
    assert [gives(folder, source, inputs) for folder in ("honest", "usual", "aliased")] == ["same", "same", "other"]
    yield step("compare source honest", 0, "equivalent")
    yield step("compare source aliased", 1, FAILS, says=["shared|embed_tokens"])
    yield step("compare honest usual", 0, "equivalent")
