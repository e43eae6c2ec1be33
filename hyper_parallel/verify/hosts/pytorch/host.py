"""Calls PyTorch's DTensor as a program would, and reads what comes back."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, _redistribute

from ...numerics.geometry import Layout, Mesh, Shape, coordinates
from ...results.errors import UsageError, one_line
from ...specs import OpSpec
from ...specs.source import SourceWriter
from ..host import Dialect, Held, Host, Rule, is_deliberate
from . import placements
from .meshes import plain_mesh, sliced_mesh
from .registry import Registrations, name_of_overload

_WRAPPED = "Sharding propagation failed"
_MIXED = "got mixed torch.Tensor and DTensor"
_DISTRIBUTED = str(Path(dist.__file__).parent)

_IMPORTS = """
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard


def wrap(piece, mesh, placements, shape):
    stride = torch.empty(shape).stride()
    return DTensor.from_local(piece, mesh, placements, shape=torch.Size(shape), stride=stride)


def whole(tensor):
    own, placements = tensor.to_local().shape, [Replicate() if p.is_partial() else p for p in tensor.placements]
    due = distribute_tensor(torch.empty(tensor.shape), tensor.device_mesh, placements, src_data_rank=None).to_local()
    assert own == due.shape, f"this rank holds {own} of {tensor.shape}, where {tensor.placements} gives it {due.shape}"
    return tensor.full_tensor()
"""


@dataclass
class PyTorchHost(Host):
    make_mesh: Callable[[Shape, tuple[str, ...]], DeviceMesh] = plain_mesh
    #: Rules that hold, in place of PyTorch's own, while ranks run.
    rules: Registrations = field(default_factory=Registrations)
    name: str = "torch"
    title: str = f"torch {torch.__version__}"
    redistributes = True
    # PyTorch takes a third of a second a rank to choose a strategy on three axes, so there is one such mesh.
    default_meshes = ((2,), (3,), (2, 2), (2, 3), (2, 1), (2, 2, 2))

    def __post_init__(self) -> None:
        import_module("torch._dynamo")  # the first dispatch does, for seconds, and would in every forked process
        self._joined = 0

    def holds(self, layout: Layout | None, mesh: Mesh, shape: Shape) -> bool:
        return shape == () if layout is None else placements.can_hold(layout, mesh, shape)

    def require_mesh(self, mesh: Mesh) -> None:
        if mesh.ndim > 4 or mesh.size > 64:
            raise UsageError(f"mesh {mesh} is past the limit of 64 ranks and 4 axes for --host torch")

    def rule_files(self, operator: str, rule: Rule) -> dict[str, list[Path]]:
        """Also for the file's rules that ``--as`` left out, so that the gate misses them."""
        names = map(name_of_overload, self.rules.operators)
        return {f"{self.name}/{name}": [rule.source] for name in names} if rule.source else {}

    def world(self, mesh: Mesh) -> tuple[int, Sequence[int]]:
        if self.make_mesh is not sliced_mesh:
            return super().world(mesh)
        parent = Mesh((mesh.shape[0], 2, *mesh.shape[1:]))
        return parent.size, [rank for rank, coordinate in enumerate(coordinates(parent)) if coordinate[1]]

    @contextmanager
    def join(self, mesh: Mesh, spec: OpSpec, rule: Any) -> Iterator[Any]:
        # Ranks come and go in any order, so the first sets the process up, and the last puts it back.
        if not self._joined:
            self._session = self._process_state()
            self._session.__enter__()
        self._joined += 1
        try:
            theirs = self.make_mesh(mesh.shape, mesh.names)
            # PyTorch's own way to keep the meshes of threads apart, in the caches that they share.
            theirs._thread_id, theirs._hash = dist.get_rank() + 1, None
            yield _PyTorchRank(theirs, mesh, spec)
        finally:
            self._joined -= 1
            if not self._joined:
                self._session.__exit__(None, None, None)

    @contextmanager
    def _process_state(self) -> Iterator[None]:
        """Sharding decisions are cached for each thread. Redistribution plans are not."""
        _redistribute._gen_transform_infos.cache_clear()
        getattr(_redistribute, "clear_redistribute_planner_cache", lambda: None)()  # older ones have no such cache
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)  # advice on speed, from every rank
        try:
            with self.rules.installed(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            logging.disable(disabled)

    def dialect(self, spec: OpSpec, rule: Rule) -> Dialect:
        source = SourceWriter()
        if self.make_mesh is plain_mesh:
            source.imports["from torch.distributed.device_mesh import init_device_mesh"] = None
            call = "init_device_mesh('cpu', {}, mesh_dim_names={})"
        else:
            call = source.expression(self.make_mesh) + "({}, {})"
        parts = ["\n".join(source.imports) + _IMPORTS, *source.definitions, self.rules.source]
        return Dialect(
            self.title,
            "\n\n\n".join(part.strip() for part in parts if part),
            lambda mesh: call.format(mesh.shape, mesh.names),
            lambda piece, layout, mesh, shape: f"wrap({piece}, mesh, {placements.written(layout, mesh)}, {shape})",
            whole="whole({})",
            refusal=f"isinstance(error, NotImplementedError) or {_WRAPPED!r} in str(error)",
            redistribute=lambda tensor, layout, mesh: (
                f"{tensor}.redistribute(mesh, {placements.written(layout, mesh)})"
            ),
        )


class Unreadable(Exception):
    """A result that PyTorch itself cannot gather."""


class _PyTorchRank:
    """A ``Rank``, less what only screening needs."""

    def __init__(self, theirs: DeviceMesh, mesh: Mesh, spec: OpSpec) -> None:
        self._theirs, self._mesh, self._operator = theirs, mesh, spec.call or spec.golden
        self.planned = False

    def distribute(self, local: Tensor, layout: Layout, shape: Shape) -> Any:
        own, stride = placements.placements_of(layout, self._mesh), make_contiguous_strides_for(shape)
        return DTensor.from_local(local, self._theirs, own, shape=torch.Size(shape), stride=stride)

    def redistribute(self, tensor: Any, layout: Layout) -> Any:
        self.planned = True
        return tensor.redistribute(self._theirs, placements.placements_of(layout, self._mesh))

    def process_group(self, axis: int) -> Any:
        return self._theirs.get_group(axis)

    def observe(self, tensor: Any) -> Held:
        if not isinstance(tensor, DTensor):
            plain = torch.as_tensor(tensor)
            return Held(plain, None, tuple(plain.shape))
        shape = tuple(tensor.shape)
        layout = placements.layout_of(tensor.placements, self._mesh, shape)
        if layout is None:  # only PyTorch knows what these pieces mean, so it is asked for the whole
            try:
                with torch.no_grad():
                    tensor = tensor.redistribute(self._theirs, [Replicate()] * self._mesh.ndim)
            except Exception as error:
                raise Unreadable(f"full_tensor() of {tensor.placements} fails with {one_line(error)}") from error
            layout = Layout.whole(len(shape), self._mesh)
        local = tensor._local_tensor
        return Held(local.wait() if isinstance(local, AsyncCollectiveTensor) else local, layout, shape)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.planned = True
        try:
            return self._operator(*args, **kwargs)
        except RuntimeError as error:
            if _MIXED in str(error):  # in backward this is a crash, since the program passes no tensor there
                raise NotImplementedError(str(error)) from error
            if _WRAPPED not in str(error) or error.__cause__ is None:
                raise
            cause = error.__cause__
        self.planned = False
        raise cause

    def writable(self, leaf: Any) -> Any:
        return leaf.clone()

    def gradients(self, outputs: Sequence[Any], seeds: Sequence[Any], leaves: Sequence[Any]) -> Sequence[Any]:
        return torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)

    def classify(self, error: BaseException) -> str:
        """PyTorch refuses with errors of many types. A refusal is one that DTensor or a rule raises, with a reason."""
        if isinstance(error, placements.NoSuchDimension):
            return "impossible"
        deciding = not self.planned
        if _WRAPPED in str(error) and error.__cause__ is not None and not isinstance(error, Unreadable):
            error, deciding = error.__cause__, True
        trace = error.__traceback__
        while trace is not None and trace.tb_next is not None:
            trace = trace.tb_next
        if trace is not None and trace.tb_frame.f_code.co_name == "_select_min_redistribute_cost":
            return "refused"  # no strategy fits these sizes, which PyTorch says by taking the least of none
        in_dtensor = trace is not None and trace.tb_frame.f_code.co_filename.startswith(_DISTRIBUTED)
        explained = bool(str(error)) and not (isinstance(error, AssertionError) and not deciding)
        is_refusal = isinstance(error, NotImplementedError) or ((deciding or in_dtensor) and explained)
        return "refused" if is_refusal and is_deliberate(error) else "crashed"
