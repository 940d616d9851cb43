"""What the benchmark times. To add a scenario, add a row here and, if it needs new files, a recipe in workloads.py."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scenario:
    line: str
    """samemodel's arguments, run in the workload folder. `{out}` is a scratch folder."""
    verdict: str
    ratio: float | None = None
    """The target for its time, as a multiple of the floor's, or of `against`'s."""
    mebibytes: int | None = 64
    """The target for its peak memory."""
    against: str | None = None
    has_baselines: bool = False
    side_files: tuple[str, ...] = ()

    @property
    def models(self) -> list[str]:
        """The files that the floor reads. Each is named after the workload that writes it."""
        files = [word for word in self.line.split() if word.endswith((".pt", ".safetensors", ".onnx", ".gguf"))]
        return files + list(self.side_files)

    @property
    def exit_code(self) -> int:
        return 1 if self.verdict in ("different", "broken") else 0


LLAMA_WEIGHTS = ("llama.hf/llama.safetensors",)

SCENARIOS = {
    "exact": Scenario("compare exact.pt exact.safetensors", "identical", 1.1, has_baselines=True),
    "cast": Scenario("compare cast.pt cast.safetensors --allow-cast", "close", 1.15, has_baselines=True),
    "drift": Scenario("compare drift.pt drift.safetensors", "different", 1.8, has_baselines=True),
    "many": Scenario("compare many.pt many.safetensors", "identical", 7, 128, has_baselines=True),
    "check-pt": Scenario("check exact.pt", "sound", 2),
    "check-safetensors": Scenario("check exact.safetensors", "sound", 2),
    "discover": Scenario("compare exact.pt ported.safetensors --write-rules {out}/rules.toml", "different", 10, 256),
    "rules": Scenario("compare exact.pt ported.safetensors --rules ported.toml", "equivalent", 2, 256),
    "renamed": Scenario("compare many.pt renamed.safetensors", "different", 5, None, against="many"),
    "huge": Scenario("compare huge.pt huge.safetensors", "identical", 1.15),
    "strided": Scenario("compare strided.pt strided.safetensors", "identical", 2),
    "deflated": Scenario("compare deflated.pt deflated.safetensors", "identical"),
    "deflated-records": Scenario("compare records.pt records.safetensors", "identical"),
    "onnx": Scenario("compare graph.safetensors graph.onnx", "equivalent", 4, 256),
    "onnx-external": Scenario(
        "compare external.safetensors external.onnx", "equivalent", 2, 256, side_files=("external.data",)
    ),
    "experts": Scenario(
        "compare experts.safetensors experts.hf", "equivalent", 1.5, side_files=("experts.hf/model.safetensors",)
    ),
    "gguf-bf16": Scenario("compare llama.hf llama.gguf", "equivalent", 1.3, 80, side_files=LLAMA_WEIGHTS),
    "gguf-f16": Scenario("compare llama.hf halved.gguf --allow-cast", "close", 2, 256, side_files=LLAMA_WEIGHTS),
}
