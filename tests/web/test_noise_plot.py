"""The plot of quantised tensors in the page that --html writes."""

import math
import struct
import subprocess

from playwright.sync_api import expect

from models import safetensors


def q8_0(tensors):
    """The bytes of a GGUF file whose tensors are one Q8_0 block each, from a table of name to codes. The scale is 1."""
    table = b"".join(
        struct.pack("<Q", len(name)) + name.encode() + struct.pack("<IQIQ", 1, 32, 8, 64 * number)
        for number, name in enumerate(tensors)
    )
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 0) + table
    blocks = (struct.pack("<e32b", 1, *codes).ljust(64, b"\0") for codes in tensors.values())
    return head + bytes(-len(head) % 32) + b"".join(blocks)


def test_each_quantised_tensor_has_a_point_and_a_row(binary, page, tmp_path):
    codes = [127, -127] * 16
    errors = {"embed.weight": 0.125, "h.0.mlp.weight": 0.25, "h.1.mlp.weight": 16, "h.2.mlp.weight": 0.25}
    source = {name: [code + error for code in codes] for name, error in errors.items()}
    (tmp_path / "a").write_bytes(safetensors(source))
    (tmp_path / "b").write_bytes(q8_0(dict.fromkeys(errors, codes)))
    command = [binary, "compare", "a", "b", "--allow-quantized", "--html", "report.html"]
    assert subprocess.run(command, cwd=tmp_path, stdout=subprocess.DEVNULL).returncode == 1
    page.goto((tmp_path / "report.html").as_uri())

    ratios = {name: f"{20 * math.log10(math.hypot(127, error) / error):.1f} dB" for name, error in errors.items()}
    assert page.locator("#noise circle").all_text_contents() == [f"{name}: Q8_0, {it}" for name, it in ratios.items()]
    heights = [float(point.get_attribute("cy")) for point in page.locator("#noise circle").all()]
    assert heights[0] < heights[1] == heights[3] < heights[2]
    page.locator("#noise circle.fail").click()
    expect(page.locator("#table tbody tr")).to_have_count(1)
    expect(page.locator("#table tbody tr")).to_contain_text(f"Q8_0{ratios['h.1.mlp.weight']}")
