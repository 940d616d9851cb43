"""Models that transformers knows only through the code that `auto_map` names."""

from pathlib import Path

import torch
import transformers as tf

from kit import FAILS, case, passes, save_st, step, write_json
from loader_kit import loads, twin

CODE = {
    "configuration_gate.py": """from transformers import PreTrainedConfig


class GateConfig(PreTrainedConfig):
    model_type = "gate"
""",
    "modeling_gate.py": """from torch import nn
from transformers import PreTrainedModel

from .configuration_gate import GateConfig
from .squash import squash


class GateModel(PreTrainedModel):
    config_class = GateConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = nn.Embedding(16, config.width)
        self.out = nn.Linear(config.width, 4)
        self.post_init()

    def forward(self, ids):
        return (self.out(squash(self.embed(ids))) * getattr(self.config, "output_gain", 1.0),)
""",
    "squash.py": """def squash(x):
    return x.tanh()
""",
}


def custom_code(folder, **config):
    """A model that transformers knows only through the code in its folder."""
    save_st(
        {"embed.weight": torch.randn(16, 8), "out.weight": torch.randn(4, 8), "out.bias": torch.randn(4)},
        f"{folder}/model.safetensors",
    )
    write_json(
        f"{folder}/config.json",
        {
            "model_type": "gate",
            "architectures": ["GateModel"],
            "width": 8,
            "auto_map": {"AutoConfig": "configuration_gate.GateConfig", "AutoModel": "modeling_gate.GateModel"},
        }
        | config,
    )
    for name, text in CODE.items():
        Path(folder, name).write_text(text)
    return tf.AutoModel.from_pretrained(folder, trust_remote_code=True).eval()


def runs(folder, model):
    return loads(folder, model, tf.AutoModel, trust_remote_code=True)


@case
def custom_code_changed():
    """The code that auto_map names is compared as text: line endings are nothing, an edit is another model."""
    model = custom_code("source")
    text = CODE["modeling_gate.py"]
    (twin("source", "crlf") / "modeling_gate.py").write_bytes(text.replace("\n", "\r\n").encode())
    (twin("source", "edited") / "modeling_gate.py").write_text(text.replace("self.embed(ids)", "self.embed(ids) * 2"))
    assert (runs("crlf", model), runs("edited", model)) == ("same", "other")
    yield passes("compare source crlf")
    yield step("compare source edited", 1, "different", says=["modeling_gate"], codes=["setting"])


@case
def custom_code_lost():
    """The export lacks the file that its auto_map names; the source is a bare checkpoint."""
    model = custom_code("whole")
    torch.save(model.state_dict(), "a.pt")
    (twin("whole", "lost") / "modeling_gate.py").unlink()
    assert (runs("whole", model), runs("lost", model)) == ("same", "broken")
    yield passes("compare a.pt whole")
    yield step("compare whole lost", 1, FAILS, says=["modeling_gate"], codes=["lost-code"])
    yield step("compare a.pt lost", 1, "broken", says=["modeling_gate"], codes=["lost-code"])
    yield step("check lost", 1, "broken", says=["modeling_gate"], codes=["lost-code"])


@case
def custom_code_import_lost():
    """The named code imports a file beside it, which the export lacks; a training script may be left out."""
    model = custom_code("source")
    twin("source", "no-script")
    Path("source/train.py").write_text("STEPS = 100\n")
    (twin("source", "no-import") / "squash.py").unlink()
    assert (runs("no-script", model), runs("no-import", model)) == ("same", "broken")
    yield passes("compare source no-script")
    yield step("compare source no-import", 1, FAILS, says=["squash"], codes=["lost-code"])


@case
def custom_code_key_on_one_side():
    """Only the author's code knows the default of a key, so losing one is a difference."""
    model = custom_code("source", output_gain=0.25, transformers_version="4.44.0")
    twin("source", "newer", transformers_version="5.27.1")
    twin("source", "lost", drop=["output_gain"])
    assert (runs("newer", model), runs("lost", model)) == ("same", "other")
    yield passes("compare source newer")
    yield step("compare source lost", 1, "different", says=["output_gain"], codes=["setting"])
    yield passes("compare source lost --ignore-setting output_gain")
