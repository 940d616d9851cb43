from torch import nn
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
        return (self.out(squash(self.embed(ids) * 2)) * getattr(self.config, "output_gain", 1.0),)
