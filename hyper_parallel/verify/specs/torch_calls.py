"""Shorthand for operators whose golden is torch's own function, on plain tensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .spec import OpSpec, Sample, tensor

X = tensor("a b")
X3 = tensor("a b c")
SCALAR = tensor("")
TIES = tensor("a b", "ties")
MASK = tensor("a b", "bool")
INTEGERS = tensor("a b", "integer")


def torch_function(name: str) -> Callable[..., Any]:
    """The public function that dispatches under this name; failing that, the method."""
    module, _, rest = name.partition("_")
    if module in ("linalg", "fft", "special"):
        return getattr(getattr(torch, module), rest)
    function = getattr(F, name, None) or getattr(torch, name, None)
    if name.endswith("_") or not callable(function) or isinstance(function, type):
        return lambda first, *args, **kwargs: getattr(first, name)(*args, **kwargs)
    return function


def specs(family: str, names: str, *samples: Sample, call: Any = None, **options: Any) -> list[OpSpec]:
    """One spec for each name. ``call`` is for an operator that a plain call by name does not reach."""
    made = []
    for name in names.split():
        function = call or torch_function(name)
        in_place = options.get("in_place", name.endswith("_") and not name.endswith("__"))
        settings = {"golden": function, **options, "in_place": in_place}
        made.append(OpSpec(name, samples=samples, call=function, family=family, **settings))
    return made
