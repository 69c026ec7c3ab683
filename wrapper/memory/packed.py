"""A weight that stays as it is stored, in 8 bits or in GGUF's blocks, and is widened only as its layer runs.

To everything else it has the shape and the dtype in which it runs, so models, LoRAs and offloading need not know of it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.quantizers.gguf.utils import dequantize_functions
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor
from torch.nn import functional

from ..compat import tree_map_only, without_tensor_subclasses
from ..errors import UnsupportedError

_aten = torch.ops.aten
_ALIKE = (_aten.detach.default, _aten.alias.default, _aten.clone.default, _aten._pin_memory.default)
_SPLITS = (_aten.split.Tensor, _aten.split_with_sizes.default)


class PackedWeight(Tensor):
    codes: Tensor  # (rows, columns) in fp8 or int8, or (rows, bytes) of GGUF's blocks
    scales: Tensor | None  # (rows, 1) in fp32
    blocks: GGMLQuantizationType | None

    def __new__(cls, weight: "PackedWeight", requires_grad: bool = False) -> "PackedWeight":
        """accelerate makes a parameter in this way. For a new one, use `of`."""
        return weight

    def __init__(self, *_: object, **__: object) -> None:
        pass

    @staticmethod
    def of(
        codes: Tensor, dtype: torch.dtype, scales: Tensor | None = None, blocks: GGMLQuantizationType | None = None
    ) -> "PackedWeight":
        numbers, size = (1, 1) if blocks is None else GGML_QUANT_SIZES[blocks]
        shape = len(codes), codes.shape[1] // size * numbers
        weight: Any = Tensor._make_wrapper_subclass(PackedWeight, shape, dtype=dtype, device=codes.device)
        weight.codes, weight.scales, weight.blocks = codes, scales, blocks
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        form = self.codes.dtype if self.blocks is None else self.blocks.name
        return f"PackedWeight({form} as {self.dtype}, {list(self.shape)}, on {self.device})"

    def widened(self) -> Tensor:
        if self.blocks is not None:
            numbers, size = GGML_QUANT_SIZES[self.blocks]
            precision = torch.float32 if self.dtype == torch.float32 else torch.float16  # that of the scales
            values = dequantize_functions[self.blocks](self.codes.reshape(-1, size), numbers, size, precision)
            return values.reshape(self.shape).to(self.dtype)
        return (self.codes if self.scales is None else self.codes.float() * self.scales).to(self.dtype)

    @property
    def widening_room(self) -> int:
        """The bytes that `widened` holds at once. GGUF's blocks pass through two more tensors of its size."""
        return self.numel() * self.itemsize * (1 if self.blocks is None else 3)

    @property
    def widening_traffic(self) -> int:
        """The bytes that it reads and writes. Each of those further tensors is written, and read again."""
        return self.codes.nbytes + 2 * self.widening_room - self.numel() * self.itemsize

    def with_parts(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "PackedWeight":
        scales = None if self.scales is None else change(self.scales)
        return PackedWeight.of(change(self.codes), dtype or self.dtype, scales, self.blocks)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        """Group offloading moves a weight in this way."""
        with without_tensor_subclasses():
            Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.codes, self.scales, self.blocks = other.codes, other.scales, other.blocks

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes"] if self.scales is None else ["codes", "scales"], (self.dtype, self.blocks)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, *_: object) -> "PackedWeight":
        return PackedWeight.of(parts["codes"], context[0], parts.get("scales"), context[1])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is functional.linear:
            return _linear(*args, **kwargs or {})
        if function is functional.embedding:  # Only the rows that are looked up are widened.
            ids, table = args[:2]
            return table.with_parts(lambda part: _rows_at(part, ids.flatten())).widened().unflatten(0, ids.shape)
        with without_tensor_subclasses():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], dict(kwargs or {})
        if function in _ALIKE or (function is _aten.slice.Tensor and args[1] == 0):
            return first.with_parts(lambda part: function(part, *args[1:], **kwargs))
        if function is _aten._to_copy.default:
            dtype = kwargs.pop("dtype", None)
            return first.with_parts(lambda part: function(part, **kwargs), dtype)
        if function in _SPLITS and args[2:] in ((), (0,)):
            lengths = [len(part) for part in function(first.codes, args[1])]
            return [first[sum(lengths[:index]) :][:length] for index, length in enumerate(lengths)]
        if function in (_aten.is_pinned.default, _aten.record_stream.default):
            return [function(getattr(first, name), *args[1:]) for name in first.__tensor_flatten__()[0]][0]  # noqa: RUF015
        if function._schema.is_mutable and isinstance(first, PackedWeight):
            raise UnsupportedError(
                "A quantised weight cannot be edited in place, as by fusing a LoRA. Leave the LoRA unfused, or take "
                "weights that are not quantised."
            )
        args, kwargs = tree_map_only(PackedWeight, PackedWeight.widened, (args, kwargs))
        return function(*args, **kwargs)


def _linear(input: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Scaling the output with the bias takes one pass, where the weight would take three. In fp16 it could overflow."""
    may_overflow = input.dtype == torch.float16 or torch.is_autocast_enabled(input.device.type)
    if weight.scales is None or may_overflow or torch.is_grad_enabled():
        return functional.linear(input, weight.widened(), bias)
    output = functional.linear(input, weight.codes.to(weight.dtype))
    scales = weight.scales.flatten()
    return output.mul_(scales) if bias is None else torch.addcmul(bias, output, scales, out=output)


def _rows_at(part: Tensor, rows: Tensor) -> Tensor:
    """As bytes, since few kernels take fp8."""
    return part.view(torch.uint8).index_select(0, rows).view(part.dtype)
