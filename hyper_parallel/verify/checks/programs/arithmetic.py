"""In a rank: the arithmetic that both runs get. It is fp64, with no dropout, and starts from the same weights."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ....torch_versions import DisableTorchFunction, TorchDispatchMode, pytree, schema_of

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_aten = torch.ops.aten
_INITIALISERS = (_aten.normal_.default, _aten.uniform_.default)
#: Their results depend on the order of a sum, which sharding changes.
_SUMS = {_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.sum, _aten.mean, _aten.convolution}


class Arithmetic(TorchDispatchMode):
    """``observe`` gets each operator on plain tensors, before it runs, and may return what to call with its result."""

    def __init__(self, widens: bool, perturbs: bool, observe: Callable[..., Callable[[Any], None] | None]) -> None:
        """``perturbs`` moves each sum by up to a unit in its last place, to measure what rounding can do."""
        super().__init__()
        self._widens, self._observe = widens, observe
        self._noise = torch.Generator().manual_seed(0) if perturbs else None
        if widens:
            _widen_what_no_operator_makes()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():  # autograd's own calls on our DTensors must not come to the layer
            return self._run(func, types, args, kwargs or {})

    def _run(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if self._widens and _names_a_narrow_dtype(func, args, kwargs):
            args, kwargs = pytree.tree_map_only(torch.dtype, _wide, (args, kwargs))
        elif any(each is not Tensor and not issubclass(each, nn.Parameter) for each in types):
            if func in _INITIALISERS and isinstance(args[0], DTensor) and not args[0].is_meta:
                return _drawn_whole(func, *args, **kwargs)
            if any(hasattr(each, "__tensor_flatten__") for each in types):
                return NotImplemented  # its operators on plain tensors come back here
            return func(*args, **kwargs)
        if self._widens and _computes(func) and any(getattr(each, "dtype", None) in _NARROW for each in args):
            args = [each.double() if isinstance(each, Tensor) and each.dtype in _NARROW else each for each in args]
        then = self._observe(func, args)
        result = func(*args, **kwargs)
        if self._widens and func is _aten.lift_fresh.default and result.dtype in _NARROW:
            result = result.double()
        if self._noise and func.overloadpacket in _SUMS and type(result) is Tensor and result.is_floating_point():
            noise = torch.rand(result.shape, generator=self._noise).to(result.device) * 2 - 1
            result = result + (result * noise * torch.finfo(result.dtype).eps).to(result.dtype)
        if then:
            then(result)
        return result


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype in _NARROW else dtype


def _names_a_narrow_dtype(func: Any, args: Any, kwargs: Any) -> bool:
    """A view as another dtype, and the empty tensor that is given a loaded file's bytes, must keep theirs."""
    if not any(type(each) is torch.dtype and each in _NARROW for each in (*args, *kwargs.values())):
        return False
    return func is not _aten.view.dtype and not (func is _aten.empty.memory_format and list(args[0]) == [0])


@cache
def _computes(func: Any) -> bool:
    """Whether it makes a new tensor from its arguments' values."""
    is_copy = func.overloadpacket in (_aten.new_empty, _aten.clone)  # as deepcopy makes them
    return func.namespace == "aten" and not (is_copy or func.is_view or schema_of(func).is_mutable)


def _drawn_whole(func: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    """On a CPU, each rank would draw the same numbers for its shard."""
    whole = func(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)
    with torch.no_grad():
        return tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))


def _widen_what_no_operator_makes() -> None:
    def widen(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if type(tensor) in (Tensor, nn.Parameter) and tensor is not None and tensor.dtype in _NARROW:
            tensor.data = tensor.data.double()

    def disabled(scaler: Any, *args: Any, **kwargs: Any) -> None:
        """Nothing underflows, and its operators take only fp32."""
        begin(scaler, enabled=False)

    torch.set_default_dtype(torch.float64)
    torch.set_default_dtype = lambda d: None
    nn.modules.module.register_module_parameter_registration_hook(widen)
    nn.modules.module.register_module_buffer_registration_hook(widen)
    begin, torch.amp.GradScaler.__init__ = torch.amp.GradScaler.__init__, disabled  # type: ignore[method-assign, assignment]


def poison_empty_modules() -> None:
    """Whatever ``to_empty`` finds in memory could pass for weights, or differ between the runs."""
    usual = nn.Module.to_empty

    def to_empty(module: nn.Module, **options: Any) -> nn.Module:
        for parameter in usual(module, **options).parameters(options.get("recurse", True)):
            parameter.detach().fill_(torch.nan if parameter.is_floating_point() else 0)
        return module

    nn.Module.to_empty = to_empty  # type: ignore[method-assign, assignment]


def switch_dropout_off(on_use: Callable[[], None]) -> None:
    def without(usual: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(usual)
        def dropout(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(usual).bind(*args, **kwargs)
            given.apply_defaults()
            if given.arguments["training"] and given.arguments["p"]:
                on_use()
            return given.arguments["input"]

        return dropout

    def attention(*args: Any, dropout_p: float = 0, **kwargs: Any) -> Any:
        if dropout_p or any(args[4:5]):
            on_use()
        return usual_attention(*args[:4], *[0.0] * len(args[4:5]), *args[5:], **kwargs)

    for name in _DROPOUTS:
        setattr(F, name, without(getattr(F, name)))
    torch.dropout = lambda input, p, train: F.dropout(input, p, train)
    usual_attention, F.scaled_dot_product_attention = F.scaled_dot_product_attention, attention
