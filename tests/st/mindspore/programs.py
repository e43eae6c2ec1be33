"""On the ranks: the fused operators, training, and what must be refused. References are numpy's."""

import copy
import os
import pickle
import re
from contextlib import contextmanager
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

import hyper_parallel
from examples import mindspore_mlp
from hyper_parallel import DistributedOp, DTensor, NoRuleError, Partial, RefusalError, distribute_tensor, mc2
from hyper_parallel.core.dtensor import device_mesh
from hyper_parallel.core.dtensor.base import GradientRefusal
from hyper_parallel.core.shard.ops.parallel_ops_register import scratch_registry
from tests.helpers import ROOT, S0, S1, P, R

from .operators import close, distributed, values


@contextmanager
def mindspore_platform():
    """As if the process had started with HYPER_PARALLEL_PLATFORM=mindspore."""
    with (
        mock.patch.dict(os.environ, HYPER_PARALLEL_PLATFORM="mindspore"),
        mock.patch.object(device_mesh, "platform", hyper_parallel.get_platform()),
        mock.patch.object(device_mesh, "_DEVICE_MESH_MAP", {}),
    ):
        yield


def signs(*shape, seed):
    """Sparse enough that every sum below is exact in bf16."""
    generator = np.random.default_rng(seed)
    return (generator.choice([-1, 1], shape) * (generator.random(shape) < min(0.5, 3 / min(shape)))).astype(np.float32)


def mlp(mesh, dtype, trans_x2, gather_output, sizes=(8, 6, 7), group="tp"):
    """Both operators unmodified, on rows over all axes. The hidden size need not divide."""
    m, k, n = sizes
    x, up, down, of_y, of_gathered = (
        signs(*shape, seed=seed) for seed, shape in enumerate([(m, k), (k, n), (n, k), (m, k), (m, k)])
    )
    others, size = [R] * (mesh.ndim - 1), mesh.size("tp")
    flip = np.transpose if trans_x2 else np.asarray
    operands = [
        distribute_tensor(Tensor(np.ascontiguousarray(array)).astype(getattr(ms, dtype)), mesh, placements)
        for array, placements in [
            (x, [S0] * mesh.ndim),
            (flip(up), [*others, S0 if trans_x2 else S1]),
            (flip(down), [*others, S1 if trans_x2 else S0]),
        ]
    ]

    def forward(x, up, down):
        hidden, gathered = ops.all_gather_matmul(x, up, group, size, trans_x2=trans_x2, gather_output=gather_output)
        y = ops.matmul_reduce_scatter(hidden, down, group, size, trans_x2=trans_x2)
        assert (y.placements, y.dtype) == (x.placements, x.dtype)
        assert gathered.shape == ((m, k) if gather_output else (0,))
        loss = (y.astype(ms.float32) * Tensor(of_y)).sum()
        if gather_output:
            loss = loss.full_tensor() + (gathered.full_tensor().astype(ms.float32) * Tensor(of_gathered)).sum()
        return loss, y

    (_, y), gradients = ms.value_and_grad(forward, (0, 1, 2), has_aux=True)(*operands)
    close(y.full_tensor(), x @ up @ down, "y", 0)
    of_hidden = of_y @ down.T
    expected = [of_hidden @ up.T + gather_output * of_gathered, flip(x.T @ of_hidden), flip((x @ up).T @ of_y)]
    for name, operand, ours, theirs in zip(("x", "up", "down"), operands, gradients, expected):
        assert theirs.any()
        close(operand.wrap_grad(ours).full_tensor(), theirs, f"the gradient of {name}", 0)


def other_layouts(mesh):
    """k sharded beside the gather leaves a Partial product; a frozen operand gets no collective of its own."""
    x, w, weights = values(4, 6), values(6, 4, seed=1), values(4, 4, seed=2)
    spread = distributed(weights, mesh, [S0, S1])
    gradient = ms.grad(lambda a: a.redistribute(mesh.flatten(), [S1]).square().sum())(spread)
    close(spread.wrap_grad(gradient).full_tensor(), 2 * weights, "through another mesh", 0)
    for call, first, second, placements in [
        (lambda a, b: ops.all_gather_matmul(a, b, "tp", 2)[0], [S1, S0], [S0, R], (P, R)),
        (lambda a, b: ops.all_gather_matmul(a, b, "dp", 2)[0], [S0, R], [R, R], (R, R)),
        (lambda a, b: ops.matmul_reduce_scatter(a, b, "tp", 2), [S1, S1], [S0, S0], (P, S0)),
        (lambda a, b: mc2.matmul_reduce_scatter(a, b), [R, S1], [S1, S0], (S1, S0)),
    ]:
        operands = distributed(x, mesh, first), distributed(w, mesh, second)
        assert call(*operands).placements == placements
        close(call(*operands).full_tensor(), x @ w, tolerance=0)
        for place, expected in enumerate([weights @ w.T, x.T @ weights]):

            def loss(one, call=call, place=place, first=first, second=second):
                frozen = [distributed(x, mesh, first), distributed(w, mesh, second)]
                return (call(*frozen[:place], one, *frozen[place + 1 :]).full_tensor() * Tensor(weights)).sum()

            close(operands[place].wrap_grad(ms.grad(loss)(operands[place])).full_tensor(), expected, tolerance=0)


def plain_tensors(mesh):
    """The gradient is that of the sum of all ranks' losses."""
    size, rank = mesh.size(), mesh.rank
    xs, ws = [values(2, 3, seed=each) for each in range(size)], [values(3, 4, seed=9 + each) for each in range(size)]

    def loss(x, w):
        return mc2.all_gather_matmul(x, w, mesh.get_group("tp"))[0].sum()

    value, (of_x, of_w) = ms.value_and_grad(loss, (0, 1))(Tensor(xs[rank]), Tensor(ws[rank]))
    close(value, np.array((np.concatenate(xs) @ ws[rank]).sum()))
    close(of_x, np.ones((2, 4)) @ sum(ws).T)
    close(of_w, np.concatenate(xs).T @ np.ones((2 * size, 4)))
    close(mc2.matmul_reduce_scatter(Tensor(xs[rank]), Tensor(ws[rank])), sum(map(np.matmul, xs, ws))[rank : rank + 1])
    with pytest.raises(ValueError, match="world_size is 3"):
        mc2.all_gather_matmul(Tensor(xs[0]), Tensor(ws[0]), None, 3)
    with pytest.raises(ValueError, match="does not divide"):
        mc2.matmul_reduce_scatter(Tensor(values(3, 3)), Tensor(ws[0]))


def training(mesh):
    """Sharded Parameters beside the plain ones of a Cell, under MindSpore's own optimiser."""

    class Net(nn.Cell):
        def __init__(self, place):
            super().__init__()
            self.up = Parameter(place(Tensor(values(4, 6) / 8), [R, S1]), name="up")
            self.down = Parameter(place(Tensor(values(6, 4, seed=1) / 8), [R, S0]), name="down")
            self.head = nn.Dense(4, 3, Tensor(values(3, 4, seed=2) / 4), Tensor(values(3)))

        def construct(self, x):
            y = self.head(ops.tanh(x @ self.up) @ self.down)
            return ops.square(y.reduce_partial() if hasattr(y, "placements") else y).mean()

    def losses(place):
        net, x = Net(place), place(Tensor(values(8, 4, seed=3)), [S0, R])
        weights = net.trainable_params()
        optimiser = nn.SGD([w.to_local() if hasattr(w, "placements") else w for w in weights], 0.02)
        for _ in range(3):
            loss, gradients = ms.value_and_grad(net, None, weights)(x)
            optimiser(gradients)
            yield float(loss.full_tensor() if hasattr(loss, "placements") else loss)

    expected = list(losses(lambda tensor, placements: tensor))
    assert expected[2] < 0.9 * expected[0]
    np.testing.assert_allclose(
        list(losses(lambda tensor, placements: distribute_tensor(tensor, mesh, placements))), expected, 1e-5
    )


def local_parts(mesh):
    whole = values(4, 6)
    shard = Parameter(Tensor(np.split(whole, 2)[mesh.rank]), name="shard")
    made_outside = DTensor.from_local(shard, mesh, [S0], run_check=True)
    assert made_outside.to_local() is shard
    for wrapped in (lambda: made_outside, lambda: DTensor.from_local(shard, mesh, [S0])):
        close(ms.grad(lambda wrapped=wrapped: ops.square(wrapped()).sum(), None, shard)(), 2 * shard.asnumpy())
    average = ms.grad(lambda piece: DTensor.from_local(piece, mesh, [Partial("avg")]).full_tensor().sum())(
        Tensor(whole)
    )
    close(average, np.full((4, 6), 0.5))
    x = distributed(whole, mesh, [R])
    close(ms.grad(lambda x: (x.to_local(grad_placements=[P]) * (mesh.rank + 1)).sum())(x), np.full((4, 6), 3))
    for made in (type(x)(shard, mesh, [S0]), DTensor.from_local_with_layout(shard, made_outside.layout)):
        close(made.full_tensor(), whole)
    with pytest.raises(ValueError, match="disagree"):
        DTensor.from_local(Tensor(values(2 + mesh.rank, 3)), mesh, [S0], run_check=True)


def writes_and_copies(mesh):
    whole = values(4, 6)
    weight = Parameter(distributed(whole, mesh, [S0]), name="weight")
    assert (weight.shape, weight.size, weight.nbytes, len(weight), ops.shape(weight)) == ((4, 6), 24, 96, 4, (4, 6))
    copies = [copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight + 0)]
    ops.assign_sub(weight, distributed(whole, mesh, [R]) * 3)
    weight.mul_(2)
    close(weight.full_tensor(), -4 * whole)
    weight.set_data(Tensor(whole + 1))
    close(weight.full_tensor(), whole + 1)
    for each in copies:
        close(each.full_tensor(), whole)
    assert [getattr(each, "name", None) for each in copies] == ["weight", "weight", None]
    assert weight.sum().reduce_partial().item() == (whole + 1).sum()
    assert "placements=[Shard(0)]" in str(weight + 0)


def _added(x):
    return x + 1


def refusals(mesh):
    """Above all, nothing may quietly run on a shard as if it were the tensor."""
    x, w = distributed(values(4, 6), mesh, [S0]), distributed(values(6, 4), mesh, [S1])
    for error, message, call in [
        (RefusalError, r"Exp: exp refuses .*Partial.* valid after .*redistribute", lambda: ops.exp(x.sum(0))),
        (RefusalError, "world_size is 4", lambda: ops.all_gather_matmul(x, w, "tp", 4)),
        (RefusalError, "no group called 'ep'", lambda: ops.all_gather_matmul(x, w, "ep", 2)),
        (RefusalError, "must be Shard", lambda: ops.matmul_reduce_scatter(x, w, "tp", 2)),
        (RefusalError, "both be DTensors", lambda: ops.all_gather_matmul(x, Tensor(values(6, 4)), "tp", 2)),
        (RefusalError, "mean of integers", lambda: ops.mean(x.astype(ms.int32))),
        (RefusalError, "Partial", lambda: ops.RealDiv()(x.astype(ms.int32).sum(0), 2)),
        (RefusalError, "not supported on DTensors", lambda: ops.ReduceSum(skip_mode=True)(x, ())),
        (NoRuleError, "has no layout rule", lambda: ops.dropout(x)),
        (RefusalError, "must be a number, or a plain tensor", lambda: ops.Addcmul()(x, x, x, Tensor(values(6)))),
        (RefusalError, "takes a 2-D DTensor", lambda: ops.bias_add(x.unsqueeze(2), Tensor(values(6)))),
        (RefusalError, "does not divide into 4", lambda: ops.Split(1, 4)(x)),
        (TypeError, "both be MindSpore tensors", lambda: mc2.all_gather_matmul(x, values(6, 4))),
        (ValueError, "same dtype", lambda: mc2.all_gather_matmul(x.to_local(), Tensor(values(6, 4)).half())),
        (ValueError, "the device chooses the back end", lambda: mc2.all_gather_matmul(x, w, backend="ring")),
        (ValueError, "only an operator can leave", lambda: x.redistribute(mesh, [Partial("norm2")])),
        (TypeError, "takes a mindspore.Tensor, not numpy", lambda: type(x)(values(4, 6), mesh, [R])),
        (NoRuleError, "__setitem__", lambda: x.__setitem__(0, 1.0)),
        (ValueError, "call full_tensor", x.asnumpy),
        (ValueError, "call full_tensor", lambda: float(x.sum())),
        (ValueError, "would hold nothing", lambda: distribute_tensor(Tensor(values(1, 4)), mesh, [S0])),
        (TypeError, "call redistribute", lambda: distribute_tensor(x, mesh, [R])),
        (NotImplementedError, "mindspore.jit", lambda: ms.jit(_added)(x)),
        (NotImplementedError, "first derivatives", lambda: ms.grad(ms.grad(lambda x: (x * x).sum()))(x)),
        (GradientRefusal, "in place", lambda: ms.grad(lambda x: (x * 2).add_(1).sum())(x)),
        (GradientRefusal, "reduce_partial", lambda: ms.grad(lambda x: x.max().exp().full_tensor())(x)),
        (RuntimeError, "meta", lambda: Tensor(x).asnumpy()),
        (RuntimeError, "meta", lambda: ops.stack([x, x]).asnumpy()),
        (RuntimeError, "meta", lambda: ops.addn([x, x]).asnumpy()),
    ]:
        with pytest.raises(error, match=message):
            call()
    close(x.wrap_grad(ms.grad(lambda x: (x * x).sum())(x)).full_tensor(), 2 * values(4, 6), "after the errors")


def upstream_style(mesh):
    """The platform by its variable, groups by their names, and a rule under a primitive's name."""
    with mindspore_platform(), scratch_registry():
        platform, layer_class = hyper_parallel.get_platform(), hyper_parallel.core.mindspore.DTensor
        assert (platform.platform_type.name, platform.Tensor) == ("MINDSPORE", Tensor)
        with mock.patch.dict(vars(hyper_parallel)):
            assert hyper_parallel.__getattr__("DTensor") is layer_class
        mesh = hyper_parallel.init_device_mesh("cpu", mesh.shape, mesh_dim_names=mesh.mesh_dim_names)
        group = mesh.get_group("tp")
        assert isinstance(group, str)
        mlp(mesh, "float16", False, True, group=group)
        x = distributed(values(4, 6), mesh, [S0, S0])
        with pytest.raises(RefusalError, match="no axis of mesh"):
            ops.all_gather_matmul(x, distributed(values(6, 4), mesh, [R, R]), "hccl_world_group", 4)
        close(
            ms.grad(lambda a: platform.differentiable_all_reduce(a, "sum", group).sum())(Tensor([1.0])), np.array([2])
        )

        close(mc2.matmul_reduce_scatter(ops.ones((2, 1)), ops.ones((1, 1)), str(group)), np.array([[2]]))
        with pytest.raises(NotImplementedError, match="gradient for sum and avg, not for max"):
            ms.grad(lambda a: platform.differentiable_all_reduce(a, "max", group).sum())(Tensor([1.0]))

        class Flip(DistributedOp):
            def infer_layout(self, layouts, extra_args):
                assert list(extra_args[0]) == [1]
                return layouts[0]

        Flip("ReverseV2")
        close(ops.flip(x, (1,)).full_tensor(), values(4, 6)[:, ::-1])
        weights = Tensor(values(4, 6, seed=1))
        gradient = ms.grad(lambda x: (ops.flip(x, (1,)) * weights).sum())(x)
        close(x.wrap_grad(gradient).full_tensor(), values(4, 6, seed=1)[:, ::-1])


def example_and_manual(mesh):
    (snippet,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/mindspore.md").read_text(), re.DOTALL | re.MULTILINE)
    with mindspore_platform():
        mindspore_mlp.main()
        exec(snippet, {"__name__": "manual"})
