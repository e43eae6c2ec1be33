"""Seeds for random operators on DTensors, agreed between ranks without communication.

Each mesh numbers its random calls, and a block's seed comes from that number. torch's own generator is not the
source, since ranks often seed it differently. It does name each call, by one draw: activation checkpointing
winds it back before it recomputes, and the call then gets its old number and so its old mask.
"""

from collections.abc import Sequence
from hashlib import blake2b
from itertools import count

from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.platform.rank_local import RankLocalDict

#: Calls that can be replayed. It far exceeds those between a forward pass and its recomputation.
_REMEMBERED = 1 << 16

_STATE = RankLocalDict("random")


def manual_seed(seed: int) -> None:
    """Restart the random operators on DTensors. Give every rank the same seed, once the process group exists."""
    _STATE.clear()
    _STATE["seed"] = int(seed)


def next_seed(mesh: DeviceMesh, token: int, recomputing: bool, block: Sequence[int]) -> int:
    counter, numbers = _STATE.setdefault(mesh, (count(), {}))
    if not (recomputing and token in numbers):
        numbers.pop(token, None)
        numbers[token] = next(counter)
        if len(numbers) > _REMEMBERED:
            del numbers[next(iter(numbers))]
    text = repr((_STATE.get("seed", 0), mesh.mesh_shape, mesh.axis_names, mesh.rank_list[0], numbers[token], *block))
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest(), "little")
