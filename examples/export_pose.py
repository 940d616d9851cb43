"""Export a pose network from safetensors to ONNX, with the proof built in.

Needs: pip install 'samemodel[onnx]'
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import samemodel


class PoseNet(nn.Module):
    """From a window of WiFi channel state to 17 keypoints."""

    def __init__(self) -> None:
        super().__init__()
        self.c1 = nn.Conv1d(56, 64, 3, padding=1, dilation=1)
        self.c2 = nn.Conv1d(64, 128, 3, padding=2, dilation=2)
        self.c3 = nn.Conv1d(128, 128, 3, padding=4, dilation=4)
        self.fc1, self.fc2 = nn.Linear(128, 256), nn.Linear(256, 34)

    def forward(self, window: torch.Tensor) -> torch.Tensor:
        for convolution in self.c1, self.c2, self.c3:
            window = convolution(window).relu()
        return torch.sigmoid(self.fc2(self.fc1(window.mean(dim=2)).relu()))


with tempfile.TemporaryDirectory() as folder:
    # The trainer kept the layers in two groups: enc.c1.weight, head.fc1.weight and so on.
    weights, trained = Path(folder, "pose.safetensors"), PoseNet().state_dict()
    save_file({("enc." if name[0] == "c" else "head.") + name: value for name, value in trained.items()}, weights)

    report = samemodel.export_onnx(
        PoseNet(),
        torch.randn(1, 56, 20),
        Path(folder, "pose.onnx"),
        weights=weights,
        opset=18,
        input_names=["csi_window"],
        output_names=["keypoints"],
        atol=1e-5,
    )
    print(report)
