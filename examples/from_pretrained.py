"""A nested training checkpoint, with a prefix and cached buffers, against what `from_pretrained` really built.

Needs: pip install 'samemodel[torch]' transformers
"""

import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import samemodel

sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
trained = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_neox", num_hidden_layers=2, **sizes))

with tempfile.TemporaryDirectory() as folder:
    checkpoint, package = Path(folder, "step-1000.pt"), Path(folder, "package")
    state = trained.state_dict(prefix="_orig_mod.backbone.")
    for name, buffer in trained.named_buffers(prefix="_orig_mod.backbone"):
        state[name] = buffer
    state["_orig_mod.backbone.gpt_neox.rotary_emb.cos_cached"] = torch.arange(64.0).cos()
    optimizer = torch.optim.AdamW(trained.parameters())
    torch.save({"state": {"model": state, "optimizer": optimizer.state_dict()}, "step": 1000}, checkpoint)
    trained.save_pretrained(package)

    # The weights and their prefix are found. A cache that the loaded model has too, such as inv_freq, is compared.
    loaded = AutoModelForCausalLM.from_pretrained(package)
    print(samemodel.assert_same(checkpoint, loaded, ignore="*.cos_cached"))
    samemodel.assert_same(loaded, package)

    print("\nA config with one layer too few loads with no more than a warning:\n")
    loaded = AutoModelForCausalLM.from_pretrained(package, num_hidden_layers=1)
    print(report := samemodel.compare(checkpoint, loaded, ignore="*.cos_cached"))
    assert report.verdict == "different"
