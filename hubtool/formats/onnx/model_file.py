"""Reads the weights of an ONNX file, for `inspect` and `diff`."""

from pathlib import Path

from hubtool.common.errors import InputError, summary_of
from hubtool.formats.files import FileContents
from hubtool.tensors.lazy import from_array


def read_contents(path: Path) -> FileContents:
    import onnx_ir

    if path.suffix != ".onnx":  # external data, which is mapped into memory with the file that names it
        return FileContents({})
    try:
        model = onnx_ir.load(path)
        weights = {name: value.const_value for name, value in model.graph.initializers.items()}
        tensors = {name: from_array(weight.numpy()) for name, weight in weights.items() if weight is not None}
    except Exception as error:  # protobuf has errors of its own
        raise InputError(f"{path} is not a whole ONNX model ({summary_of(error)}). Fetch it again.") from None
    names = {"inputs": model.graph.inputs, "outputs": model.graph.outputs}
    return FileContents(tensors, {key: [value.name for value in values] for key, values in names.items()})
