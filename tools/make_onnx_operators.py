"""Records the operators that the installed onnx package defines.

After a line with the newest IR version, each line is one version of one operator: its domain, name and first opset, the
least and most inputs and outputs, a mark for each input and each output, and its attributes with their types.
A `!` marks one that is required. An operator that was withdrawn has only the first three fields.
"""

from pathlib import Path

import onnx
from onnx.defs import OpSchema

TABLE = Path(__file__).resolve().parents[1] / "crates/samemodel-core/src/judge/graph/operators.tsv"


def kind(attribute: OpSchema.Attribute) -> str:
    return str(attribute.type).removeprefix("AttrType.").lower()


def row(schema: OpSchema) -> list[object]:
    head: list[object] = [schema.domain, schema.name, schema.since_version]
    if schema.deprecated:
        return head
    attributes = (f"{'!' * each.required}{name}:{kind(each)}" for name, each in sorted(schema.attributes.items()))
    single = OpSchema.FormalParameterOption.Single
    marks = ("".join("!" if it.option == single else "?" for it in ends) for ends in (schema.inputs, schema.outputs))
    return [*head, schema.min_input, schema.max_input, schema.min_output, schema.max_output, *marks, *attributes]


def main() -> None:
    schemas = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda it: (it.domain, it.name, it.since_version))
    rows = [[onnx.IR_VERSION, f"onnx {onnx.__version__}"], *map(row, schemas)]
    TABLE.write_text("".join("\t".join(map(str, each)) + "\n" for each in rows))


if __name__ == "__main__":
    main()
