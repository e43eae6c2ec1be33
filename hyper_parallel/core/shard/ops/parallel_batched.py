"""Operators that scatter, shift or convolve along some dimensions, and treat the others as a batch."""

from typing import Any

from hyper_parallel.core.shard.ops.factors import Operand, Site, factor_rule


def _along(dim: int, operands: dict[Operand, str], output: str, broadcasts: bool = False) -> str:
    """Each operand has its own name for ``dim``, which must be whole, and they share the other dimensions."""
    first = next(iter(operands))
    place = first.label(dim) + first.ndim
    others = {(each.ndim, *each.shape[:place], *each.shape[place + 1 :]) for each in operands}
    if not first.ndim or len({own[0] if broadcasts else own for own in others}) > 1:
        raise ValueError(f"the tensors must have one shape, but for dimension {dim}")
    words = [
        " ".join(name if at == place else f"d{at}" for at in range(first.ndim)) for name in (*operands.values(), output)
    ]
    return f"{', '.join(words[:-1])} -> {words[-1]}"


@factor_rule("scatter scatter_add")
def _scatter(input: Operand, dim: int, index: Operand, other: Any = None, *, value: Any = None) -> str:
    if not isinstance(other, Operand):
        return _along(dim, {input: "i^", index: "j^"}, "i")
    return _along(dim, {input: "i^", index: "j^", other: "k^"}, "i") + "; linear(0, 2)" * input.is_float


@factor_rule("index_add")
def _index_add(input: Operand, dim: int, index: Operand, source: Operand, *, alpha: Any = 1) -> str:
    return _along(dim, {input: "i^", source: "j^"}, "i").replace(",", ", j,") + "; linear(0, 2)" * input.is_float


@factor_rule("take_along_dim")
def _take_along_dim(input: Operand, indices: Operand, dim: int) -> str:
    return _along(dim, {input: "i^", indices: "j^"}, "j", broadcasts=True) + "; moves(0)"


@factor_rule("one_hot")
def _one_hot(input: Operand, num_classes: int = -1) -> str:
    if num_classes < 0:
        raise ValueError("give num_classes, since no rank knows the largest index")
    return f"... -> ... {num_classes}"


@factor_rule("roll")
def _roll(input: Operand, shifts: Any, dims: Any = None) -> str:
    return f"... -> ...; whole{input.labels_of(dims)}; moves(0)"


@factor_rule("diff")
def _diff(input: Operand, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> str:
    count = 1 + (prepend is not None) + (append is not None)
    flow = f"; linear({', '.join(map(str, range(count)))})" * input.is_float
    return f"{', '.join(['...'] * count)} -> ...; resizes({dim}); no_broadcast{flow}"


@factor_rule("isin")
def _isin(elements: Operand, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> str:
    if not isinstance(elements, Operand):
        raise ValueError("the elements must be a tensor")
    return f"..., [{' '.join(map(str, getattr(test_elements, 'shape', ())))}] -> ..."


@factor_rule("view_as_complex")
def _view_as_complex(input: Operand) -> Any:
    def kernel(site: Site, x: Any) -> Any:
        """An empty shard may have any strides."""
        return site.apply(x) if x.numel() else site.apply(x.reshape(0, 2)).reshape(x.shape[:-1])

    return "... 2 -> ...", kernel


@factor_rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(input: Operand, weight: Operand, bias: Operand | None = None, *settings: Any, **options: Any) -> str:
    """Only the batch: torch refuses a shard of channels that is empty."""
    image = "_ " * (weight.ndim - 1)
    return f"... {image}, _ {image}, [_] -> ... {image}; linear(0, 2); linear(1, 2)"
