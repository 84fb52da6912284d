"""In a worker: traces a model into an ONNX graph, and quantizes that."""

import logging
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.common.frameworks import torch
from hubtool.models.running import as_state, load
from hubtool.models.stock import read_config
from hubtool.runtimes.timm import TimmRuntime
from hubtool.runtimes.torchvision import TorchvisionRuntime
from hubtool.runtimes.transformers import TransformersRuntime
from hubtool.tensors.lazy import Array
from hubtool.verification.recorded import Replay

_OPSET = 18
_GRAPH_FIELD = b"\x3a"  # field 7 of ModelProto, followed by its length
_LARGE_WEIGHT_BYTES = 10_000
_SMALLEST_CONVOLUTION = 100_000  # smaller ones save little, and gave three quarters of ResNet-18's error


def export(
    model: Replay, inputs: Mapping[str, Array], outputs: Sequence[str], path: Path, *, is_external: bool
) -> None:
    runtime, artifact = model.runtime, model.artifact
    if isinstance(runtime, TransformersRuntime):
        stock, state = runtime.stock_for(artifact), as_state(artifact.tensors, whole=True)
        module, _ = load(stock, read_config(artifact.folder, stock), state, attn_implementation="eager")
    else:
        assert isinstance(runtime, TimmRuntime | TorchvisionRuntime)
        module = runtime.load(artifact)

    class WithNamedOutputs(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, values: list[Any]) -> tuple[Any, ...]:
            if not isinstance(runtime, TransformersRuntime):
                return (self.model(*values),)
            result = self.model(**dict(zip(inputs, values, strict=True)), return_dict=True)
            return tuple(result[name] for name in outputs)

    axes = {0: "batch_size", 1: "sequence_length"} if "input_ids" in inputs else {0: "batch_size"}
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    program = torch.onnx.export(
        WithNamedOutputs().eval(),
        ([torch.tensor(values) for values in inputs.values()],),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=([axes] * len(inputs),),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    _save(program.model, path, is_external=is_external)


def quantize(source: Path, target: Path, *, is_external: bool) -> None:
    """Each output channel gets a scale of its own. With one scale for a whole matrix, MiniLM's cosine falls to 0.85."""
    import onnx
    import onnx_ir
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source)
    del model.graph.value_info[:]  # the quantizer infers shapes again, and stops where its own differ
    _store_convolutions_in_int8(model.graph)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        logging.disable(logging.WARNING)
        try:
            # Seven bits for the weights keep processors without VNNI from overflowing.
            settings = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul", "Gather"]}
            quantize_dynamic(model, Path(folder, target.name), use_external_data_format=is_external, **settings)
        finally:
            logging.disable(logging.NOTSET)
        _save(onnx_ir.load(Path(folder, target.name)), target, is_external=is_external)


def _store_convolutions_in_int8(graph: Any) -> None:
    """They still compute in float32, since onnxruntime's integer convolution has only one scale for all channels."""
    from onnx import helper, numpy_helper

    of_convolutions = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in of_convolutions]:
        if math.prod(tensor.dims) < _SMALLEST_CONVOLUTION:
            continue
        name, weight = tensor.name, numpy_helper.to_array(tensor)
        scales = np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True).clip(1e-30) / np.float32(127)
        tensor.CopyFrom(numpy_helper.from_array(np.round(weight / scales).astype(np.int8), f"{name}_int8"))
        graph.initializer.append(numpy_helper.from_array(scales.ravel(), f"{name}_scales"))
        graph.node.insert(0, helper.make_node("DequantizeLinear", [f"{name}_int8", f"{name}_scales"], [name], axis=0))


def _save(model: Any, path: Path, *, is_external: bool) -> None:
    """torch describes each node with the stack of Python files that made it, by their local paths."""
    import onnx_ir

    graphs = [*model.graphs(), *model.functions.values()]
    nodes = [node for graph in graphs for node in graph]
    values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None]
    for part in (model, *graphs, *nodes, *values):
        part.metadata_props.clear()
        part.doc_string = None
    model.producer_version = None
    path.parent.mkdir(exist_ok=True)
    if is_external:
        onnx_ir.save(model, path, external_data=f"{path.name}_data")
    else:
        _write_weights_one_by_one(model, path)


def _write_weights_one_by_one(model: Any, path: Path) -> None:
    """Saving a whole message holds three more copies of the weights. Protobuf reads joined messages as one."""
    import onnx
    from onnx_ir import serde

    weights = [value for value in model.graph.initializers.values() if value.const_value.nbytes > _LARGE_WEIGHT_BYTES]
    for value in weights:
        del model.graph.initializers[value.name]
        value.const_value.name = value.name
    without_weights = serde.serialize_model(model)

    def parts_of_graph() -> Iterator[bytes]:
        yield without_weights.graph.SerializeToString()
        for value in weights:
            yield onnx.GraphProto(initializer=[serde.serialize_tensor(value.const_value)]).SerializeToString()

    around_graph = onnx.ModelProto()
    around_graph.CopyFrom(without_weights)
    around_graph.ClearField("graph")
    with path.open("wb") as file:
        file.write(around_graph.SerializeToString() + _GRAPH_FIELD + _varint(sum(map(len, parts_of_graph()))))
        file.writelines(parts_of_graph())


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
