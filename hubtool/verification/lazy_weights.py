"""In a worker: a torch tensor that stands for a weight, and reads it only when an operation uses it.

Stock loaders rename, fuse and tie such tensors as they do any others, so a model of any size runs in little memory.
This is the one module that uses torch's private API, and the one that imports torch at its top.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from hubtool.common.cores import for_each
from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import BLOCK_ELEMENTS, Array, LazyTensor
from hubtool.verification.weight_values import Values, of_tensor, probe_for

aten = torch.ops.aten
_SAME_VALUES = {aten.detach, aten.alias}
_COPIES = {aten.clone, aten._to_copy}
_REARRANGEMENTS = {
    *(aten.t, aten.transpose, aten.permute, aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze),
    *(aten.slice, aten.split, aten.split_with_sizes, aten.stack, aten.cat, aten.baddbmm, aten.index_copy),
}
# A weight up to this size is multiplied whole, which is quicker.
WHOLE_ELEMENTS = BLOCK_ELEMENTS


class NotLazy(Exception):
    """The model does something to a weight that only a real tensor can do."""

    last: ClassVar["NotLazy | None"] = None

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        NotLazy.last = self


@contextmanager
def unwrapping_not_lazy() -> Iterator[None]:
    """Re-raises a NotLazy that torch caught, since `load_state_dict` keeps only the text of an error."""
    NotLazy.last = None
    try:
        yield
    except RuntimeError as error:
        raise NotLazy.last or error from None


class LazyWeight(torch.Tensor):  # type: ignore[misc]
    lazy: Values

    @staticmethod
    def __new__(cls, values: Values, dtype: Any = torch.float32) -> Any:
        with torch.inference_mode(False):  # a view of an ordinary tensor must be one too
            weight = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=dtype, device="cpu")
        weight.lazy = values
        return weight

    def __repr__(self) -> str:
        return f"LazyWeight({list(self.shape)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = LazyWeight(self.lazy.copy(), self.dtype)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(id(self), torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.nn.functional.linear:
                return _linear(*args, **kwargs)
            if function == torch.Tensor.data.__set__ and getattr(args[1], "lazy", 1) is not getattr(args[0], "lazy", 0):
                raise NotLazy("it replaces a lazy weight's data")
            if function is torch.Tensor.set_ and args[0] is args[-1]:  # peft's parametrization does this, to no effect
                return args[0]
            if getattr(function, "__name__", "") in ("numpy", "tolist"):
                return function(_real(args[0]), *args[1:], **kwargs)
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind, first = kwargs or {}, operation.overloadpacket, args[0]
        is_lazy = isinstance(first, LazyWeight)
        if kind is aten.set_ and first is args[-1]:
            return first
        if operation._schema.is_mutable and (is_lazy or isinstance(kwargs.get("out"), LazyWeight)):
            if kind is not aten.copy_ or first.lazy.is_view:
                raise NotLazy(f"it changes a lazy weight in place, with {kind.__name__}")
            first.lazy.take_values_of(values_of(args[1]))
            return first
        if kind in _SAME_VALUES:
            return LazyWeight(first.lazy, first.dtype)
        if kind in _COPIES and (dtype := kwargs.get("dtype") or first.dtype) in (torch.float32, torch.float64):
            return LazyWeight(first.lazy if dtype != first.dtype else first.lazy.copy(), dtype)
        if kind is aten.embedding and is_lazy:
            ids, places = torch.unique(_real(args[1]), return_inverse=True)
            return torch.from_numpy(first.lazy.pick(ids.tolist())).to(first.dtype)[places]
        if kind is aten.select and args[1] == 0 and first.ndim > 2:  # one expert of many
            return LazyWeight(first.lazy.item(args[2] % len(first)), first.dtype)
        if kind is aten.equal and all(isinstance(arg, LazyWeight) for arg in args):
            return bool(first.lazy.equals(args[1].lazy))
        if kind in _REARRANGEMENTS and (is_lazy or isinstance(first, list | tuple)):
            return _deferred(operation, args, kwargs)
        return operation(*tree_map(_real, args), **tree_map(_real, kwargs))


def as_weight(tensor: LazyTensor, *, whole: bool) -> Any:
    """Returns a torch tensor, in float32 if it is a float. Only floats with two or more axes are left on disk."""
    if not is_float(tensor.dtype):
        return torch.from_numpy(np.array(tensor.whole()))
    weight = LazyWeight(of_tensor(tensor))
    return _real(weight) if whole or len(tensor.shape) < 2 or not tensor.size else weight


def make_parameters_writable(model: Any) -> None:
    """Marks the parameters that the runtime made by joining tensors as not views, so they can be given new values."""
    for weight in model.parameters():
        if isinstance(weight, LazyWeight):
            weight.lazy.is_view = False


def values_of(tensor: Any) -> Values:
    if isinstance(tensor, LazyWeight):
        return tensor.lazy
    array = torch.atleast_1d(tensor.detach()).float().numpy()
    return Values(array.shape, lambda start, stop: array[start:stop])


def _real(value: Any) -> Any:
    return torch.from_numpy(value.lazy.whole()).to(value.dtype) if isinstance(value, LazyWeight) else value


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    input, bias = _real(input), _real(bias)
    if not isinstance(weight, LazyWeight) or weight.ndim != 2 or input.shape[-1] != weight.shape[1]:
        return torch.nn.functional.linear(input, _real(weight), bias)
    values, rows = weight.lazy, input.detach().reshape(-1, input.shape[-1]).numpy()
    if rows.dtype == np.float64 and np.array_equal(rows, probe_for(rows.shape[1])):
        product = values.fingerprint().T.copy()  # the model's own run has already read it
    elif weight.numel() <= WHOLE_ELEMENTS:
        return torch.nn.functional.linear(input, _real(weight), bias)
    else:
        product, columns = np.empty((len(rows), len(weight)), rows.dtype), np.ascontiguousarray(rows.T)

        def multiply(span: tuple[int, int]) -> None:
            product[:, slice(*span)] = (values.rows(*span) @ columns).T

        for_each(multiply, values.spans())
    result = torch.from_numpy(product).reshape(*input.shape[:-1], len(weight))
    return result if bias is None else result.add_(bias)


def _deferred(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns the operation's results as lazy weights, whose shapes come from running it on the meta device."""

    def applied(to_argument: Callable[[Any], Any]) -> Any:
        return operation(*tree_map(lambda arg: to_argument(arg) if torch.is_tensor(arg) else arg, args), **kwargs)

    results = applied(lambda arg: torch.empty(arg.shape, dtype=arg.dtype, device="meta"))
    if any(result.ndim < 2 for result in tree_leaves(results)):
        return applied(_real)

    def lazy(index: int, result: Any) -> Any:
        if read := _by_rows(operation, args, kwargs, index, result.shape):
            return LazyWeight(Values(tuple(result.shape), read, is_view=True), result.dtype)

        def read_whole(start: int, stop: int) -> Array:
            return np.asarray(tree_leaves(applied(_real))[index].detach()[start:stop])

        return LazyWeight(Values(tuple(result.shape), read_whole, is_view=True, in_blocks=False), result.dtype)

    made = [lazy(index, result) for index, result in enumerate(tree_leaves(results))]
    return made if isinstance(results, list | tuple) else made[0]


def _by_rows(
    operation: Any, args: Sequence[Any], kwargs: dict[str, Any], index: int, shape: Sequence[int]
) -> Callable[[int, int], Array] | None:
    """Returns a function that reads some rows of the result without the rest, or None if that is not possible."""
    kind, first = operation.overloadpacket, args[0]
    if not all(values_of(arg).in_blocks for arg in tree_leaves(args) if isinstance(arg, LazyWeight)):
        return None
    given = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False)) | kwargs
    axes = [given.get(name, 0) % len(shape) for name in (("dim0", "dim1") if kind is aten.transpose else ("dim",))]
    if kind in (aten.stack, aten.cat) and axes == [0]:
        parts = [values_of(part) for part in first]
        return Values.joined([part.with_first_axis() for part in parts] if kind is aten.stack else parts)
    if kind is aten.slice and axes == [0] and given.get("step", 1) == 1:
        offset = slice(given.get("start"), None).indices(len(first))[0]
        return lambda start, stop: first.lazy.rows(offset + start, offset + stop)
    if kind is aten.index_copy and axes == [0]:
        return values_of(first).with_rows(args[2].numpy(), values_of(args[3]).whole())
    if kind in (aten.view, aten._unsafe_view) and shape[0] == len(first):
        return lambda start, stop: first.lazy.rows(start, stop).reshape(stop - start, *shape[1:])
    on_other_axes = kind in (aten.transpose, aten.cat, aten.slice, aten.split, aten.split_with_sizes) and all(axes)
    if not on_other_axes and kind is not aten.baddbmm:
        return None

    def read(start: int, stop: int) -> Array:
        def rows_of(arg: Any) -> Any:
            return torch.from_numpy(values_of(arg).rows(start, stop)) if torch.is_tensor(arg) else arg

        return np.asarray(tree_leaves(operation(*tree_map(rows_of, args), **kwargs))[index])

    return read
