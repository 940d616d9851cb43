"""Write this example: a training checkpoint, a faithful export of it and a faulty one.

Needs the libraries of requirements/models.txt.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

FOLDER = Path(__file__).parent
VOCABULARY, WIDTH, LAYERS = 32, 16, 4


def tiny_decoder() -> nn.ModuleDict:
    def block() -> nn.ModuleDict:
        return nn.ModuleDict({"q_proj": nn.Linear(WIDTH, WIDTH), "out_proj": nn.Linear(WIDTH, WIDTH)})

    embed, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    head.weight = embed.weight
    return nn.ModuleDict({"embed": embed, "layers": nn.ModuleList(block() for _ in range(LAYERS)), "lm_head": head})


def main() -> None:
    torch.manual_seed(0)
    model = tiny_decoder()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    checkpoint = {"model": nn.DataParallel(model).state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    torch.save(checkpoint, FOLDER / "checkpoint.pt")

    # safetensors keeps one name of a tied pair.
    export = {name: value.clone() for name, value in model.state_dict().items() if name != "lm_head.weight"}
    save_file(export, FOLDER / "model.safetensors", {"format": "pt"})

    for n in range(LAYERS):
        export[f"layers.{n}.q_proj.weight"] = export[f"layers.{n}.q_proj.weight"].t().contiguous()
    export["layers.2.out_proj.weight"][5, 11] += 0.5
    save_file(export, FOLDER / "faulty.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
