"""The specs for MindSpore's names are written in torch. Here the installed MindSpore says whether they are its own."""

import numpy as np
import pytest
import torch

from hyper_parallel.verify.checks.layouts.problems import Problem, flatten
from hyper_parallel.verify.numerics.geometry import Mesh
from hyper_parallel.verify.specs.mindspore_names import SPECS

ms = pytest.importorskip("mindspore")

#: Contiguous does not reach the hook for a tensor that is contiguous already.
CALLABLE = [spec for spec in SPECS if spec.name != "Contiguous"]
NO_CPU_KERNEL = {"CumsumExt", "Embedding", "IndexSelect", "RmsNorm", "Swiglu", "TopkExt"}
#: Operators that take some arguments when they are made: how many tensors come before those.
CONFIGURED = {"Softmax": 1, "ArgMaxWithValue": 1, "Concat": 1, "MatMul": 2, "BatchMatMul": 2, "Split": 1}
CALLS = {
    "Cast": lambda x, number: ms.ops.cast(x, {35: ms.int64, 44: ms.float64}[number]),
    "ToDtype": lambda x, dtype: x.to({torch.int64: ms.int64, torch.float64: ms.float64}[dtype]),
    "AddExt": ms.mint.add,
    "SubExt": ms.mint.sub,
    "AddScalar": ms.mint.add,
    "SubScalar": ms.mint.sub,
    "SumExt": lambda x, *rest: ms.ops.auto_generate.SumExt()(x, *rest) if len(rest) > 1 else x.sum(*rest),
    "MeanExt": lambda x, *rest: ms.ops.auto_generate.MeanExt()(x, *rest) if len(rest) > 1 else x.mean(*rest),
    "ReduceMax": lambda x, axis, keep_dims: ms.ops.ReduceMax(keep_dims)(x, axis),
    "RmsNorm": ms.ops.rms_norm,
}


class Seen(BaseException):
    pass


class Hooked(ms.Tensor):
    def __new__(cls, tensor):
        return ms.Tensor._make_subclass(cls, tensor)

    def __init__(self, tensor):
        pass

    def __fallback__(self, func, args=(), kwargs=None):
        is_packed = len(args) == 3 and isinstance(args[1], str)
        raise Seen(func.name, args[2] if is_packed else args, kwargs or {})


def call(name, args, kwargs):
    if name in CALLS:
        return CALLS[name](*args, **kwargs)
    primitive = getattr(ms.ops.auto_generate, name, None) or getattr(ms.ops, name)
    count = CONFIGURED.get(name, len(args))
    return primitive(*args[count:])(*args[:count], **kwargs)


def outline(value):
    if isinstance(value, (list, tuple)):
        return [outline(item) for item in value]
    return "tensor" if isinstance(value, ms.Tensor) else value


def problems(spec):
    return [Problem(spec, n, (2, 3, 4, 5)[: len(each.symbols)], Mesh((1,)), 0) for n, each in enumerate(spec.samples)]


@pytest.mark.parametrize("spec", CALLABLE, ids=lambda spec: spec.name)
def test_a_spec_has_mindspores_arguments_and_values(spec):
    for problem in problems(spec):
        arrays = [whole.array.astype("f") if whole.array.dtype == "d" else whole.array for whole in problem.inputs]
        args, kwargs = problem.sample.bind([Hooked(ms.Tensor(array)) for array in arrays])
        with pytest.raises(Seen) as caught:
            call(spec.name, args, kwargs)
        name, seen, seen_kwargs = caught.value.args
        assert (name, seen_kwargs) == (spec.name, kwargs)
        # The first gets MindSpore's own dtype, and the primitive of the second makes its axis a tuple.
        assert spec.name in ("ToDtype", "Softmax") or outline(seen) == outline(args)

        if spec.name not in NO_CPU_KERNEL:
            outputs = flatten(call(spec.name, *problem.sample.bind(list(map(ms.Tensor, arrays)))))
            assert [output.shape for output in outputs] == [expected.shape for expected in problem.expected]
            for output, expected in zip(outputs, problem.expected):
                np.testing.assert_allclose(output.asnumpy(), expected, rtol=1e-4, atol=1e-5)
