"""On the ranks: no write to a MindSpore DTensor is lost, and no rank takes another's part for its own."""

import pickle

import numpy as np
import pytest
import torch.distributed as dist
from mindspore import Parameter, Tensor, ops

from hyper_parallel import NoRuleError, RefusalError, distribute_tensor
from tests.helpers import S0, S1, P, R

from .operators import close, distributed, values


def through_views(mesh):
    views = ["x[:, 1]", "x[:, 1:3]", "x.narrow(1, 1, 2)", "x.T", "x.reshape(4, 2, 3)", "x.chunk(2, 1)[1]", "x.data"]
    places = [np.s_[:, 1], np.s_[:, 1:3], np.s_[:, 1:3], ..., ..., np.s_[:, 3:], ...]
    for view, place in zip(views, places):
        x, expected = distributed(values(4, 6), mesh, [S0]), values(4, 6)
        part = eval(view)
        part.mul_(3)
        part.copy_(part + 1)
        expected[place] = expected[place] * 3 + 1
        close(x.full_tensor(), expected, view)


def as_advised(mesh):
    x, expected = distributed(values(4, 6), mesh, [S0]), values(4, 6)
    with pytest.raises(NoRuleError, match=r"whole = x.full_tensor\(\).* x.copy_\(whole\)"):
        x[1] = 0.0
    whole = x.full_tensor()
    whole[0] = expected[0] = 0.0
    x.copy_(whole)
    close(x.full_tensor(), expected)

    rows, update = Tensor([3]), Tensor(np.ones((1, 6), np.float32))
    with pytest.raises(NoRuleError, match=r"args\[0\].copy_\(distribute_tensor\(copy_0, mesh, \[Replicate\(\)\]\)\)"):
        ops.scatter_update(x, rows, update)
    ops.scatter_update(copy := x.full_tensor(), rows, update)
    x.copy_(distribute_tensor(copy, mesh, [R]))
    expected[3] = 1
    close(x.full_tensor(), expected)

    y, pending = distributed(expected, mesh, [S1]), distributed(expected, mesh, [P])
    with pytest.raises(RefusalError, match=r"valid after args\[1\].redistribute\(mesh, \[Replicate\(\)\]\)"):
        x.add_(y)
    x.add_(y.redistribute(mesh, [R]))
    close(x.full_tensor(), 2 * expected)
    with pytest.raises(RefusalError, match=r"copy_0 = args\[0\].redistribute\(mesh, \[Replicate\(\)\]\).*bring the"):
        pending.div_(2, rounding_mode="floor")
    copy = pending.redistribute(mesh, [R])
    copy.div_(2, rounding_mode="floor")
    pending.copy_(copy.redistribute(mesh, [R]))
    close(pending.full_tensor(), expected // 2)


def pickled(mesh):
    own = distributed(values(4, 6), mesh, [S0])
    files = [pickle.dumps(each) for each in (own, Parameter(own, name="w"), own.redistribute(mesh, [R]))]
    dist.broadcast_object_list(files, src=0)
    close(pickle.loads(files[2]).full_tensor(), values(4, 6))
    for data in files[:2] if mesh.rank else ():
        for use in (lambda x: x.full_tensor(), lambda x: x + 1, own.copy_, lambda x: x.asnumpy()):
            with pytest.raises(RuntimeError, match="holds only rank 0's part, and this is rank 1"):
                use(pickle.loads(data))
    close(pickle.loads(pickle.dumps(own)).full_tensor(), values(4, 6))
