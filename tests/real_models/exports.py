"""ONNX exports of published models by both of PyTorch's exporters, with recordings of PyTorch's outputs."""

from pathlib import Path
from typing import Any

from prepare import load, once, save

RESNET = "microsoft/resnet-50"
DISTILGPT2 = "distilbert/distilgpt2"
STEMS = {RESNET: "resnet50", DISTILGPT2: "distilgpt2"}
EXPORTERS = ["dynamo", "traced"]
# The dynamic axes of every input.
AXES = {RESNET: {0: "batch"}, DISTILGPT2: {0: "batch", 1: "sequence"}}


def logits_only(repo: str) -> Any:
    """The model, with its parameters under their own names, as a function from tensors to logits."""
    model = load(repo).eval()
    forward = model.forward
    if repo == RESNET:
        model.forward = lambda pixel_values: forward(pixel_values=pixel_values).logits
    else:
        model.forward = lambda input_ids, attention_mask: (
            forward(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits
        )
    return model


def inputs(repo: str, batch: int, length: int) -> dict[str, Any]:
    import torch

    generator = torch.Generator().manual_seed(batch)
    if repo == RESNET:
        return {"pixel_values": torch.randn(batch, 3, 224, 224, generator=generator)}
    ids = torch.randint(50257, (batch, length), generator=generator)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def export(work: Path, repo: str, exporter: str) -> Path:
    def write(path: Path) -> None:
        import torch

        example = inputs(repo, 2, 8)
        options: dict[str, Any] = {"dynamo": False, "dynamic_axes": dict.fromkeys([*example, "logits"], AXES[repo])}
        if exporter == "dynamo":
            options = {"dynamic_shapes": [AXES[repo]] * len(example), "external_data": False, "verbose": False}
        names = {"input_names": list(example), "output_names": ["logits"]}
        torch.onnx.export(logits_only(repo), tuple(example.values()), path, opset_version=18, **names, **options)

    return once(work / "onnx" / f"{STEMS[repo]}-{exporter}.onnx", write)


def recording(work: Path, repo: str) -> Path:
    def write(path: Path) -> None:
        model, tensors = logits_only(repo), {}
        for case, size in enumerate([(1, 5), (3, 11)]):
            given = inputs(repo, *size)
            tensors |= {f"{case}.input.{name}": value for name, value in given.items()}
            tensors[f"{case}.output.logits"] = model(*given.values()).detach()
        save(tensors, path)

    return once(work / "onnx" / f"{STEMS[repo]}-recording.safetensors", write)
