"""Seeds for random operators on DTensors, agreed between ranks without communication.

Each mesh numbers its random calls, and a block's seed comes from that number. torch's own generator is not the
source, since ranks often seed it differently. It does name each call, by one draw: activation checkpointing
winds it back before it recomputes, and the call then gets its old number and so its old mask.
"""

import json
from collections.abc import Sequence
from hashlib import blake2b

from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.platform.rank_local import RankLocalDict

#: Calls that can be replayed. It far exceeds those between a forward pass and its recomputation.
_REMEMBERED = 1 << 16

_STATE = RankLocalDict("random")


def manual_seed(seed: int) -> None:
    """Restart the random operators on DTensors. Give every rank the same seed, once the process group exists."""
    _STATE.clear()
    _STATE["seed"] = int(seed)


def get_rng_state() -> str:
    """Where the random operators on DTensors have got to, such as dropout. Save it with a checkpoint."""
    return json.dumps({"seed": _STATE.get("seed", 0), "calls": _STATE.get("calls", {})})


def set_rng_state(state: str) -> None:
    """Go on from a ``get_rng_state``, on meshes like those of the run that it came from."""
    try:
        stored = json.loads(state)
        seed, calls = int(stored["seed"]), {name: int(count) for name, count in stored["calls"].items()}
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise ValueError(f"expected what hyper_parallel.get_rng_state() returned, not {state!r:.80}") from error
    manual_seed(seed)
    _STATE["calls"] = calls


def next_seed(mesh: DeviceMesh, token: int, recomputing: bool, block: Sequence[int]) -> int:
    # Sibling sub-meshes share a name, so that one rank's state serves them all.
    ranks = mesh.root_mesh.rank_list if mesh.root_mesh else mesh.rank_list
    calls, numbers, name = _STATE.setdefault("calls", {}), _STATE.setdefault(mesh, {}), f"{mesh} {hash(ranks):x}"
    if not (recomputing and token in numbers):
        numbers.pop(token, None)
        numbers[token] = calls.get(name, 0)
        calls[name] = numbers[token] + 1
        if len(numbers) > _REMEMBERED:
            del numbers[next(iter(numbers))]
    text = repr((_STATE.get("seed", 0), mesh.mesh_shape, mesh.axis_names, mesh.rank_list[0], numbers[token], *block))
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest(), "little")
