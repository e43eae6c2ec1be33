import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hyper_parallel import DistributedOp, DTensor, Partial, distribute_tensor, distributed_operator
from hyper_parallel.mc2 import all_gather_matmul, matmul_reduce_scatter
from tests import properties
from tests.helpers import S0, S1, P, R, from_pieces, mesh_of, numbers, on_mesh


def leaf(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements).requires_grad_()


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2), (2, 1, 3)])
def test_redistribution_passes_the_gradient(mesh_shape):
    on_mesh(mesh_shape, lambda mesh: properties.redistribution_passes_the_gradient(mesh, 1, 60))


@pytest.mark.parametrize(
    ("operator", "inputs", "gradients"),
    [
        (all_gather_matmul, [(S0, S0), (R, S1)], [(S0, S0), (P, S1)]),
        (all_gather_matmul, [(R, S0), (R, S1)], [(R, S0), (R, S1)]),
        (all_gather_matmul, [(R, S0), (S1, R)], [(P, S0), (S1, R)]),
        (all_gather_matmul, [(S1, S0), (S0, R)], [(S1, S0), (S0, R)]),
        (matmul_reduce_scatter, [(S0, S1), (R, S0)], [(S0, S1), (P, S0)]),
        (matmul_reduce_scatter, [(R, S1), (S1, S0)], [(P, S1), (S1, S0)]),
    ],
)
def test_a_replicated_input_has_a_partial_gradient_only_where_the_output_is_split(operator, inputs, gradients):
    def body(mesh):
        wholes = [numbers(12, 5).requires_grad_(), numbers(5, 4).requires_grad_()]
        tensors = [distribute_tensor(whole, mesh, placements) for whole, placements in zip(wholes, inputs)]
        result = operator(*tensors, "tp")
        (result[0] if isinstance(result, tuple) else result).full_tensor().sum().backward()
        (wholes[0] @ wholes[1]).sum().backward()
        for tensor, whole in zip(tensors, wholes):
            assert isinstance(tensor.grad, DTensor) and torch.equal(tensor.grad.full_tensor(), whole.grad)
        return [tensor.grad.placements for tensor in tensors]

    assert on_mesh((2, 3), body) == [gradients] * 6


def test_gradients_accumulate_across_layouts_and_backward_calls():
    def body(mesh):
        x = leaf(numbers(3), mesh, R)
        x.full_tensor().sum().backward()
        assert x.grad.placements == (R,)
        x.redistribute(mesh, [S0]).full_tensor().sum().backward()
        x.full_tensor().sum().backward()
        return x.grad.placements, x.grad.full_tensor().tolist()

    assert on_mesh((2,), body) == [((P,), [3, 3, 3])] * 2


@pytest.mark.parametrize("placement", [R, P, Partial("avg")])
def test_a_scalar_dtensor_counts_once(placement):
    def body(mesh):
        x = leaf(torch.tensor(3.0), mesh, R)
        x.redistribute(mesh, [placement]).backward()
        (again,) = torch.autograd.grad(x.redistribute(mesh, [placement]), [x])
        return x.grad.full_tensor().item(), again.full_tensor().item()

    assert on_mesh((3,), body) == [(1, 1)] * 3


@pytest.mark.parametrize(
    ("kind", "gradients"), [("sum", [1, 1]), ("avg", [0.5, 0.5]), ("max", [0, 1]), ("min", [1, 0]), ("prod", [3, 2])]
)
def test_from_local_gives_each_piece_its_own_gradient(kind, gradients):
    def body(mesh):
        piece = torch.tensor([2.0 + mesh.rank], requires_grad=True)
        DTensor.from_local(piece, mesh, [Partial(kind)]).full_tensor().sum().backward()
        return piece.grad.item()

    assert on_mesh((2,), body) == gradients


def test_a_plain_leaf_gets_the_whole_gradient_through_from_local_or_distribute_tensor():
    def body(mesh):
        plain = torch.ones(4, requires_grad=True)
        wrapped = DTensor.from_local(plain, mesh, [R])
        (wrapped.redistribute(mesh, [S0]).full_tensor() * torch.arange(4)).sum().backward()
        assert wrapped.grad.full_tensor().tolist() == [0, 1, 2, 3]
        distribute_tensor(plain * 2, mesh, [S0]).full_tensor().sum().backward()
        return plain.grad.tolist()

    assert on_mesh((2,), body) == [[2, 3, 4, 5]] * 2


def test_to_local_takes_the_gradient_placements_that_it_is_told():
    def body(mesh):
        x = leaf(torch.ones(1), mesh, R)
        (x.to_local(grad_placements=[P]) * (mesh.rank + 1)).sum().backward()
        return x.grad.full_tensor().item()

    assert on_mesh((2,), body) == [3, 3]


def test_hooks_and_checkpointing_see_dtensors():
    def body(mesh):
        x, w, seen = leaf(numbers(4, 3), mesh, S0), leaf(numbers(3, 2), mesh, S1), []
        w.register_hook(lambda gradient: seen.append(gradient.placements))
        y = checkpoint(lambda x, w: all_gather_matmul(x, w)[0], x, w, use_reentrant=False)
        y.backward(numbers(4, 2))
        assert torch.equal(w.grad.full_tensor(), numbers(4, 3).T @ numbers(4, 2))
        return seen

    assert on_mesh((2,), body) == [[(S1,)]] * 2


def test_a_term_that_only_one_rank_adds_still_has_a_gradient_on_all():
    class AddOnce(DistributedOp):
        def infer_layout(self, layouts, extra_args):
            return layouts[0]

        def get_expand_impl(self, func, output_layout, layouts, extra_args):
            return func if output_layout.mesh.get_local_rank() == 0 else lambda partial, term: partial.clone()

    AddOnce("add_once")
    add_once = distributed_operator("add_once")(torch.add)

    def body(mesh):
        partial, _ = from_pieces((2,), [[]], ["sum"], mesh)
        term = leaf(numbers(2), mesh, R)
        add_once(partial, term).full_tensor().sum().backward()
        return term.grad.placements, term.grad.full_tensor().tolist()

    assert on_mesh((3,), body) == [((P,), [1, 1])] * 3


def test_what_cannot_be_right_is_refused():
    class Same(DistributedOp):
        _allow_partial_inputs = True

    Same("scale")
    scale = distributed_operator("scale")(torch.mul)
    x = leaf(numbers(2), mesh_of(2), R)
    with pytest.raises(NotImplementedError, match=r"plain tensor .* requires grad"):
        scale(x, torch.ones(2, requires_grad=True))
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(scale(x, x).to_local().sum(), [x], create_graph=True)
    with pytest.raises(NotImplementedError, match=r"through Partial\('max'\) needs communication"):
        scale(leaf(numbers(2), mesh_of(2), Partial("max")), 2).backward(torch.ones(2))
    with pytest.raises(RuntimeError, match="view"):
        scale(x, 2).to_local().mul_(2)


@pytest.mark.parametrize("container", [list, tuple])
def test_a_gradient_reaches_tensors_inside_a_list_or_a_tuple(container):
    def program(mesh):
        x = distribute_tensor(numbers(4, 2).requires_grad_(), mesh, [S0])
        (torch.cat(container([x, 2 * x]), 1).sum() + torch.stack(tensors=container([x])).sum()).backward()
        return x.grad.full_tensor().unique().tolist()

    assert on_mesh((2,), program) == [[4.0]] * 2


def test_from_local_records_nothing_under_no_grad():
    with torch.no_grad():
        x = DTensor.from_local(torch.ones(2, requires_grad=True), mesh_of(2), [S0])
    assert not x.requires_grad and not x.to_local().requires_grad


def test_a_piece_of_a_pending_maximum_has_no_gradient():
    x = leaf(numbers(2), mesh_of(2), Partial("max"))
    with pytest.raises(NotImplementedError, match=r"a piece of Partial\('max'\) has no gradient"):
        x.to_local().sum().backward()


@pytest.mark.parametrize("plain_first", [False, True])
def test_a_plain_gradient_is_added_as_the_whole_of_one(plain_first):
    class Constant(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.zeros(()))
        backward = staticmethod(lambda ctx, gradient: numbers(3))

    def body(mesh):
        x = leaf(torch.ones(3).double(), mesh, S0)
        terms = [Constant.apply, lambda x: (2 * x).full_tensor().sum()]
        sum(term(x) for term in terms[:: -1 if plain_first else 1]).backward()
        return x.grad.full_tensor().tolist()

    assert on_mesh((2,), body) == [(numbers(3) + 2).tolist()] * 2


def test_a_custom_function_may_return_its_input():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def body(mesh):
        x = leaf(numbers(3), mesh, S0)
        Reverse.apply(x).square().sum().backward()
        return x.grad.full_tensor().tolist()

    assert on_mesh((2,), body) == [(-2 * numbers(3)).tolist()] * 2


def test_a_scalar_counts_once_beside_a_root_that_is_given_its_gradient():
    def body(mesh):
        x = leaf(numbers(3), mesh, S0)
        torch.autograd.backward([x.sum(), x * 1], [None, distribute_tensor(numbers(3), mesh, [S0])])
        return x.grad.full_tensor().tolist()

    assert on_mesh((2,), body) == [(numbers(3) + 1).tolist()] * 2
