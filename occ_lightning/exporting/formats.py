"""Serialization of an exported program to ONNX or .pt2, and loading it with the target runtime."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram

from occ_lightning.exporting.inputs import OUTPUT_NAMES, Inputs

InputGroups = Mapping[str, Sequence[str]]
Runner = Callable[[Inputs], Sequence[Tensor]]


class ExportFormat(NamedTuple):
    """An output file format.

    Attributes:
        serialize: Takes the program, the file's input names by group, and the JSON metadata.
        load: Returns a callable that runs the serialized program.
        packages: The optional dependencies that the format requires.
        max_bytes: The maximum total size of the weights.
        stacks_columns: Whether the program takes one matrix per group of table columns, and
            `serialize` adds the operators that stack them. This is faster for wide tables, since
            torch's exporters take milliseconds per input.
    """

    serialize: Callable[[ExportedProgram, InputGroups, dict[str, str]], bytes]
    load: Callable[[bytes], Runner]
    packages: Sequence[str] = ()
    max_bytes: float = float("inf")
    stacks_columns: bool = False


def _serialize_onnx(
    program: ExportedProgram, groups: InputGroups, metadata: dict[str, str]
) -> bytes:
    exported = torch.onnx.export(program, verbose=False)
    assert exported is not None
    graph = exported.model.graph
    input_names = [name for names in groups.values() for name in names]
    if isinstance(program.example_inputs[0][0], dict):
        _split_onnx_inputs(graph, [len(names) for names in groups.values()])
    # Column names are arbitrary, so give internal values a prefix that no input name has.
    prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in input_names))
    node_outputs = [value for node in graph.all_nodes() for value in node.outputs]
    for index, value in enumerate([*graph.initializers.values(), *node_outputs]):
        value.name = f"{prefix}{index}"
        value.metadata_props.clear()
    batch = graph.inputs[0].shape[0]  # type: ignore[index]
    for value, name in zip(
        [*graph.inputs, *graph.outputs], [*input_names, *OUTPUT_NAMES], strict=True
    ):
        value.name = name
    exported.rename_axes({batch: "batch"})  # type: ignore[dict-item]
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()  # Remove stack traces, which contain local paths.
    exported.model.metadata_props.update(metadata)
    return cast(bytes, exported.model_proto.SerializeToString())


def _split_onnx_inputs(graph: Any, column_counts: Sequence[int]) -> None:
    """Replace each (batch, columns) input with one (batch,) input for each column."""
    from onnxscript import ir

    axes = ir.node("Constant", [], {"value_ints": [1]})
    nodes, matrices = [axes], list(graph.inputs)
    graph.inputs.clear()
    for matrix, column_count in zip(matrices, column_counts, strict=True):
        columns = [
            ir.Value(type=matrix.type, shape=ir.Shape([matrix.shape[0]]))
            for _ in range(column_count)
        ]
        graph.inputs.extend(columns)
        unsqueezed = [ir.node("Unsqueeze", [column, axes.outputs[0]]) for column in columns]
        concat = ir.node("Concat", [node.outputs[0] for node in unsqueezed], {"axis": 1})
        matrix.replace_all_uses_with(concat.outputs[0])
        nodes += [*unsqueezed, concat]
    graph.insert_before(graph[0], nodes)


def _load_onnx(content: bytes) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run_session(inputs: Inputs) -> Sequence[Tensor]:
        input_feed = inputs if isinstance(inputs, dict) else {session.get_inputs()[0].name: inputs}
        outputs = session.run(
            OUTPUT_NAMES, {name: tensor.numpy() for name, tensor in input_feed.items()}
        )
        return [torch.from_numpy(output) for output in outputs]

    return run_session


def _serialize_pt2(
    program: ExportedProgram, groups: InputGroups, metadata: dict[str, str]
) -> bytes:
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # Stack traces contain local paths.
    if isinstance(program.example_inputs[0][0], dict):
        # With `example_inputs`, `module()` compiles shape guards in time quadratic in the inputs.
        program.example_inputs = None
    torch.export.save(program, file := io.BytesIO(), extra_files=metadata)
    return file.getvalue()


def _load_pt2(content: bytes) -> Runner:
    module = torch.export.load(io.BytesIO(content)).module()
    return lambda inputs: list(map(module(inputs).get, OUTPUT_NAMES))


FORMATS = {
    # Protocol buffers are limited to 2 GiB.
    ".onnx": ExportFormat(
        _serialize_onnx, _load_onnx, ("onnx", "onnxscript", "onnxruntime"), 2e9, stacks_columns=True
    ),
    ".pt2": ExportFormat(_serialize_pt2, _load_pt2),
}
