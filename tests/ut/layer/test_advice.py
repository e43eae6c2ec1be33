"""Each piece of advice in an error message, followed to the letter, gives what one device gives."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import hyper_parallel
from hyper_parallel import DTensor, NoRuleError, Partial, RefusalError, distribute_tensor, init_device_mesh, mc2
from hyper_parallel.core.dtensor.base import map_dtensors
from hyper_parallel.core.shard import advice
from tests.helpers import S0, S1, P, R, mesh_of, numbers, on_mesh

OPERAND = r"(args(?:\[\d+\])+|\w+)"
COPY = re.compile(rf"(?:(copy_\w+) = )?{OPERAND}(\.full_tensor\(\)|\.redistribute\(mesh, \[.*?\]\)(?:\.to_local\(\))?)")
WAY_BACK = re.compile(rf"{OPERAND}\.copy_\(.*?\]\)\)")


def whole(value):
    return map_dtensors(lambda tensor: tensor.full_tensor(), value)


def followed(call, args, kwargs, mesh):
    """The result of a refused call, made again as its message says."""
    with pytest.raises((RefusalError, NoRuleError)) as caught:
        call(*args, **kwargs)
    before, _, after = str(caught.value).partition("That makes a copy")
    public = {name: getattr(hyper_parallel, name) for name in hyper_parallel.__all__}
    names = {**public, "mesh": mesh, "args": args, **kwargs}
    changed = {"args": [list(each) if isinstance(each, list | tuple) else each for each in args], **kwargs}
    fixes = COPY.findall(before)
    assert fixes, before
    for name, operand, step in fixes:
        names[name] = changed["new"] = eval(operand + step, names)
        exec(f"{operand} = new", {}, changed)
    new_args = [type(old)(new) if isinstance(old, tuple) else new for old, new in zip(args, changed["args"])]
    result = call(*new_args, **{key: changed[key] for key in kwargs})
    for statement in WAY_BACK.finditer(after):
        exec(statement[0], names)
    return result


def call(function, *args, **kwargs):
    return function, args, kwargs


T = torch.Tensor
PICKS = torch.tensor([3, 0])
# Each takes x, y and the mask m, which are sharded by rows, by columns and by rows; and p, a pending sum.
CALLS = {
    "a reduction": lambda x, y, m, p: call(torch.argmax, x),
    "a list after a plain tensor": lambda x, y, m, p: call(torch.cat, [numbers(4, 4), x, y], 0),
    "a pending sum": lambda x, y, m, p: call(torch.tanh, p),
    "in place, where moving either would do": lambda x, y, m, p: call(T.add_, x, y),
    "in place, from a pending sum": lambda x, y, m, p: call(T.mul_, x, p),
    "in place, on a pending sum": lambda x, y, m, p: call(T.tanh_, p),
    "in place, on a pending sum, from shards": lambda x, y, m, p: call(T.copy_, p, y),
    "in place, with itself": lambda x, y, m, p: call(T.mul_, p, p),
    "in place by a keyword": lambda x, y, m, p: call(F.relu, p, inplace=True),
    "in place, on a view": lambda x, y, m, p: call(T.clamp_, p[1:], 0),
    "an assignment": lambda x, y, m, p: call(T.__setitem__, x, ..., y),
    "an assignment that shifts": lambda x, y, m, p: call(T.__setitem__, x, slice(1, None), x[:, 1:].T * 2),
    "an assignment by a mask": lambda x, y, m, p: call(T.__setitem__, x, (slice(None), m[:, 0]), 0),
    "an assignment of a value for each": lambda x, y, m, p: call(T.__setitem__, x, m, numbers(8)),
    "no rule": lambda x, y, m, p: call(torch.kron, x, y),
    "no rule, in place": lambda x, y, m, p: call(T.index_fill_, x, 0, PICKS, 7.0),
    "no rule, in place, on a pending sum": lambda x, y, m, p: call(T.cumsum_, p, 0),
    "no rule, in place, with a list": lambda x, y, m, p: call(T.index_put_, x, (m,), y.sum()),
    "no rule, in place, on each of a list": lambda x, y, m, p: call(torch._foreach_tanh_, [x, y]),
}


# One device has no gradient for the first, and a DTensor none for the second.
NO_GRADIENT = ("in place, with itself", "in place, on a view")


@pytest.mark.parametrize(
    ("name", "train"),
    [(name, train) for name in CALLS for train in (False, True) if not (train and name in NO_GRADIENT)],
)
def test_a_refused_call_is_right_once_it_is_made_as_advised(name, train):
    def outcome(place, make):
        leaves = [place(numbers(4, 4, seed=seed).requires_grad_(train), each) for seed, each in enumerate((S0, S1, P))]
        x, y, p = (each.clone() for each in leaves)
        result = make(*CALLS[name](x, y, place(numbers(4, 4) > 0, S0), p))
        seen = [x, y, p] + [result] * isinstance(result, torch.Tensor)
        if train:
            sum(each.double().square().sum() for each in whole(seen)).backward()
            seen += [each.grad for each in leaves]
        return whole(seen)

    def body(mesh):
        return outcome(lambda x, placement: distribute_tensor(x, mesh, [placement]), lambda *a: followed(*a, mesh))

    expected = outcome(lambda x, _: x, lambda function, args, kwargs: function(*args, **kwargs))
    torch.testing.assert_close(on_mesh((2,), body), [expected] * 2)


def message_of(refused, *args, **kwargs):
    with pytest.raises((ValueError, NotImplementedError, RuntimeError)) as caught:
        refused(*args, **kwargs)
    return str(caught.value)


def on_two(body):
    """Runs ``body(mesh, x)``, with ``numbers(4, 4)`` sharded by rows."""
    on_mesh((2,), lambda mesh: body(mesh, distribute_tensor(numbers(4, 4), mesh, [S0])))


def test_out_is_written_to():
    def body(mesh, x):
        out = torch.zeros_like(x)
        assert message_of(torch.add, x, x, out=out).endswith("write the result with out.copy_(result).")
        out.copy_(torch.add(x, x))
        assert torch.equal(out.full_tensor(), 2 * numbers(4, 4))
        followed(torch.fliplr, (x,), {}, mesh)
        followed(torch.renorm, (x, 2, 0, 1), {"out": out}, mesh)
        assert torch.equal(out.full_tensor(), numbers(4, 4).renorm(2, 0, 1))

    on_two(body)


def test_a_plain_target_is_written_to():
    def body(mesh, x):
        for write in (T.add_, T.copy_, lambda target, value: target.__setitem__(..., value)):
            target = torch.zeros(4, 4)
            assert re.search(r"so pass args\[[12]\].full_tensor\(\)\.$", message_of(write, target, x))
            write(target, x.full_tensor())
            assert torch.equal(target.double(), numbers(4, 4))

    on_two(body)


def test_what_an_operator_writes_besides_its_result_is_brought_back():
    def body(mesh, x):
        mean, variance = (distribute_tensor(torch.ones(4).double(), mesh, [S0]) for _ in range(2))
        followed(lambda *tensors: F.batch_norm(*tensors, training=True, momentum=1), (x, mean, variance), {}, mesh)
        torch.testing.assert_close(whole([mean, variance]), [numbers(4, 4).mean(0), numbers(4, 4).var(0)])
        followed(dist.all_reduce, (x,), {}, mesh)
        assert torch.equal(x.full_tensor(), 2 * numbers(4, 4))

    on_two(body)


def test_a_write_through_a_refused_view_arrives():
    def body(mesh, x):
        expected = numbers(4, 4)
        expected.diagonal().zero_()
        followed(lambda tensor: tensor.diagonal().zero_(), (x,), {}, mesh)
        expected[0] *= 2
        assert "To write, assign to an index of the tensor itself" in message_of(x.__getitem__, 0)
        x[0] = followed(T.__getitem__, (x, 0), {}, mesh) * 2
        assert torch.equal(x.full_tensor(), expected)

    on_two(body)


def test_the_advice_knows_every_view_of_torchs():
    def is_view(name):
        packet = getattr(torch.ops.aten, name, None)
        results = [each for overload in packet.overloads() for each in getattr(packet, overload)._schema.returns[:1]]
        return any(each.alias_info and not each.alias_info.is_write for each in results)

    methods = [
        name for name in dir(T) if name[0] != "_" and callable(getattr(T, name)) and hasattr(torch.ops.aten, name)
    ]
    # No layout is refused by the first three. The others are for sparse tensors, or copy whenever they do anything.
    others = "contiguous detach positive to cpu cuda pin_memory resolve_conj resolve_neg coalesce"
    others += " values indices ccol_indices col_indices crow_indices row_indices"
    assert set(filter(is_view, methods)) - set(others.split()) - advice.VIEWS == set()


def test_a_sharded_mask():
    def body(mesh, x):
        mask, expected = x < 0, numbers(4, 4)
        message = message_of(x.__getitem__, mask)
        assert "full_tensor()" in message and "x.copy_(torch.where(mask, new, x))" in message
        assert torch.equal(whole(followed(T.__getitem__, (x, mask.full_tensor()), {}, mesh)), expected[expected < 0])
        x.copy_(torch.where(mask, x * 2, x))
        expected[expected < 0] *= 2
        assert torch.equal(x.full_tensor(), expected)

    on_two(body)


def test_other_meshes():
    def body(mesh):
        x, expected = distribute_tensor(numbers(4, 4), mesh, [S0, S1]), numbers(4, 4)
        same_ranks, fewer = (
            distribute_tensor(expected, each, [S0]) for each in (init_device_mesh("cpu", (4,)), mesh["tp"])
        )
        assert "leave the one that is written to where it is" in message_of(x.add_, same_ranks)
        x.add_(same_ranks.redistribute(mesh, x.placements))
        assert "pass full_tensor() of each but the first" in message_of(x.add_, fewer)
        x.add_(fewer.full_tensor())
        assert torch.equal(x.full_tensor(), 3 * expected)

    on_mesh((2, 2), body)


def test_a_plain_parameter_still_gets_its_gradient():
    def body(mesh, x):
        weight = torch.ones(4).double().requires_grad_()
        assert "pass DTensor.from_local(tensor, mesh, [Replicate(), ...])" in message_of(x.mul, weight)
        (x * DTensor.from_local(weight, mesh, [R])).sum().backward()
        assert torch.equal(weight.grad, numbers(4, 4).sum(0))

    on_two(body)


def test_advice_about_gradients():
    def body(mesh, x):
        x.requires_grad_()
        assert "under torch.no_grad()" in message_of(x.mul_, 2)
        with torch.no_grad():
            x.mul_(2)
        y = x.clone()
        y[:, 1].mul_(3)
        assert "write to the tensor itself" in message_of(y.sum)
        y = x.clone()
        y[:, 1] *= 3
        y.sum().backward()
        assert x.grad.full_tensor().tolist() == [[1, 3, 1, 1]] * 4

        x.grad, plain = None, (2 * numbers(4, 4)).requires_grad_()
        assert "redistribute the input so that the result is not Partial" in message_of(x.max().tanh().backward)
        assert "reduce it first" in message_of(x.max().to_local().backward)
        (x.max().redistribute(mesh, [R]).tanh() + x.max().reduce_partial()).to_local().backward()
        (plain.max().tanh() + plain.max()).backward()
        torch.testing.assert_close(x.grad.full_tensor(), plain.grad)

    on_two(body)


def test_advice_that_names_another_call():
    def body(mesh, x):
        expected = numbers(4, 4)
        assert "call full_tensor() first, or redistribute(mesh, [Replicate()])" in message_of(x.tolist)
        assert x.full_tensor().tolist() == x.redistribute(mesh, [R]).tolist() == expected.tolist()
        assert "reduce it whole" in message_of(x.norm().redistribute, mesh, [Partial("norm1")])
        torch.testing.assert_close(x.norm().reduce_partial().to_local(), expected.norm())
        assert "write x[rows, ...]" in message_of(x.T.__getitem__, [[0], [1]])
        assert torch.equal(x.T[[[0], [1]], ...].full_tensor(), expected.T[[[0], [1]], ...])

        parameter, plain = torch.nn.Parameter(x.clone()), torch.nn.Parameter(expected.clone())
        parameter.grad, plain.grad = x.clone(), expected.clone()
        assert "mc2.clip_grad_norm_" in message_of(torch.nn.utils.clip_grad_norm_, [parameter], 1.0)
        mc2.clip_grad_norm_([parameter], 1.0)
        torch.nn.utils.clip_grad_norm_([plain], 1.0)
        parameter.grad = parameter.grad.redistribute(mesh, [P])
        assert "reduce_partial() first" in message_of(torch.optim.SGD([parameter], fused=True).step)
        parameter.grad = parameter.grad.reduce_partial()
        torch.optim.SGD([parameter], foreach=True).step()
        torch.optim.SGD([plain]).step()
        torch.testing.assert_close(parameter.full_tensor(), plain)

    on_two(body)


def test_a_call_that_no_layout_mends_gets_no_redistribute():
    x = distribute_tensor(numbers(4, 4), mesh_of(2), [S0])
    assert message_of(x.add_, torch.ones(3)).endswith("No redistribute was found that makes this call valid.")
