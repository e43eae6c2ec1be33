"""Makes a refused call valid by moving its operands."""

from collections.abc import Callable, MutableSequence, Sequence
from functools import partial
from typing import Any

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Kwargs, find_dtensors, replace_dtensors
from hyper_parallel.core.dtensor.sharding import Sharding, has_empty_shard
from hyper_parallel.core.shard.advice import VIEWS
from hyper_parallel.core.shard.alternatives import Accepts, cheapest_accepted
from hyper_parallel.core.shard.cache import Uncacheable, freeze, remember
from hyper_parallel.core.shard.errors import RefusalError
from hyper_parallel.core.shard.moves import Move, bytes_sent, moved

#: Of two choices that send the same, the one that changes fewer axes is cheaper.
_PRICE_OF_A_BYTE = 1 << 10


def chosen(
    key: Any, accepts: Accepts, args: Args, kwargs: Kwargs, keeps_first: bool, slices_itself: bool
) -> list[Sharding] | None:
    """The cheapest shardings that the rule accepts. ``key`` names the rule and the operator."""
    operands = find_dtensors(args, kwargs)
    cache, price = operands[0].device_mesh.dispatch_cache, partial(_price, slices_itself)
    try:
        key = (chosen, key, freeze((*args, kwargs), tensors_by_shape=True), *[x._layout.sharding for x in operands])
        if key not in cache:
            remember(cache, key, cheapest_accepted(accepts, args, kwargs, operands, price, keeps_first))
        return cache[key]
    except (Uncacheable, TypeError):
        return cheapest_accepted(accepts, args, kwargs, operands, price, keeps_first)


def _price(slices_itself: bool, tensor: DTensorBase, target: Sharding, distance: int) -> int | None:
    source, sizes = tensor._layout.sharding, tensor.device_mesh.mesh_shape
    sent = bytes_sent(tensor, target)
    if slices_itself and distance and not sent:
        return None
    for length, old, new in zip(tensor._shape, source.dims, target.dims):
        # Few bytes would reach the empty ranks, and the others would have all the work.
        if set(new) - set(old) and has_empty_shard(length, new, sizes):
            return None
    return sent * _PRICE_OF_A_BYTE + distance


def call_moved(
    call: Callable[[Args, Kwargs], Any],
    op: str,
    args: Args,
    kwargs: Kwargs,
    targets: Sequence[Sharding],
    lists: Sequence[MutableSequence[Move]],
) -> Any:
    operands = find_dtensors(args, kwargs)
    copies = _together(op, operands, targets, lists)
    for tensor, target in zip(operands, targets):
        if (id(tensor), target) not in copies:
            copies[id(tensor), target] = moved(op, tensor, target, lists)
    given = [copies[id(tensor), target] for tensor, target in zip(operands, targets)]
    pairs = [(original, copy) for original, copy in zip(operands, given) if copy is not original]
    for _, copy in pairs:
        copy._count_writes()
    counts = [copy._write_count() for _, copy in pairs]
    result = call(*replace_dtensors((args, kwargs), given))
    for (original, copy), count in zip(pairs, counts):
        if copy._write_count() != count:
            raise RefusalError(
                f"{op} writes to its input of shape {tuple(original._shape)}, and only a moved copy has changed; "
                f"redistribute that tensor to {list(copy.placements)} yourself"
            )
        for output in find_dtensors([result]):
            output._note_if_view_of(copy, original, op in VIEWS)
    return result


def _together(
    op: str, operands: Sequence[Any], targets: Sequence[Sharding], lists: Sequence[MutableSequence[Move]]
) -> dict[tuple[int, Sharding], Any]:
    """Scalars that move alike share one collective, as the norms of a model's gradients can."""
    alike: dict[Any, list[Any]] = {}
    for tensor, target in zip(operands, targets):
        if not tensor._shape and tensor._weight is None and tensor._layout.sharding != target:
            alike.setdefault((tensor._layout.sharding, target, tensor._local.dtype), []).append(tensor)
    copies: dict[tuple[int, Sharding], Any] = {}
    for (_, target, _), tensors in alike.items():
        if len(tensors) > 2 and hasattr(tensors[0]._kernels, "stack"):
            whole = moved(op, tensors[0]._kernels.stack(tensors), Sharding(((),), target.partial), lists)
            copies |= {(id(tensor), target): each for tensor, each in zip(tensors, whole.unbind())}
    return copies


def for_optimizer(op: str, first: Any, result: Any) -> Any:
    """An optimizer writes to what it has just computed, and a target is never moved. So a reduction is carried out
    at once; and a new tensor of its state is sharded as the gradient is, or each step would gather that."""
    asker = first.device_mesh.find_asker()
    if not (asker and asker.is_optimizer and isinstance(result, DTensorBase)) or result is first:
        return result
    target = result._layout.sharding.reduced()
    if op == "new_zeros" and len(result._shape) == len(first._shape):
        shared = zip(first._layout.sharding.dims, first._shape, result._shape)
        target = target._replace(dims=tuple(axes if old == new > 1 else () for axes, old, new in shared))
    return moved(op, result, target)
