import pytest

PRODUCTS = """x @ w; ops.matmul(t, w); mint.matmul(t, s); ops.bmm(t, s); ops.MatMul(transpose_a=True)(x, y)
ops.BatchMatMul(transpose_b=True)(t, t); F.linear(x, u, b); ops.dense(t, u); ops.bias_add(ops.mm(x, w), b)"""
ELEMENTWISE = """x + y; 1 - x; mint.sub(x, y, alpha=2); ops.add(x, 3); 2 * x * y; x / y; 2 / x; -x / 4; x**2; 2**x
ops.div(x, y, rounding_mode='floor'); x % 2; t + c; x > y; (x >= 1) & ~(y == 0.5); ops.maximum(x, y); x.clamp(min=0)
ops.where(x < 0, x, y); x.masked_fill(y > 0, 1.0); ops.lerp(x, y, 0.5); ops.addcmul(x, y, y); abs(x).sqrt().log()
ops.gelu(x); nn.GELU()(x); F.silu(F.relu(x)); ops.tanh(x).sigmoid().exp()
x.astype(ms.float16); ops.cast(x, ms.int32); ops.stop_gradient(x) * x; ops.zeros_like(x) + y
ops.leaky_relu(x); ops.ones(4) - x; ops.ones(4) / x + (ops.ones(4) < x); x.type_as(y.half())"""
REDUCTIONS = """x.sum(); t.sum(axis=(0, 1), keepdims=True); mint.sum(x, 1); ops.ReduceSum(True)(x, 0)
x.mean(); ops.mean(x, 0); x.mean(axis=1, keep_dims=True)
x.max(); ops.amin(t, 1); x.max(axis=0); mint.max(x, 1); ops.min(x, 0); ops.prod(x, 0)
(x > -3).all(); mint.any(x > 3, 0); ops.argmax(x, 1); ops.std(x, 1); ops.cumsum(x, 1)
(x > 3).any(axis=0); ops.softmax(x); nn.MSELoss()(x, y)"""
VIEWS = """x.T; t.transpose(0, 2, 1); mint.transpose(t, 0, 2); t.reshape(10, 4); ops.flatten(t)
c.squeeze(); x.unsqueeze(1); c.expand_as(t); x.unbind(1); x.T.contiguous()
ops.broadcast_to(c, (2, 3, 4)); t[:, 1:3, None]; ops.cat([x, y], 1); ops.split(x, 2, 1); x.chunk(2, 1)"""
ON_TWO_AXES = "ops.matmul(t, w); F.linear(x, u, b); x * y - 1; x.mean(); x.max(); ops.prod(x, 0); t.reshape(10, 4)"


@pytest.mark.parametrize(
    ("family", "shape"),
    [(PRODUCTS, (2,)), (ELEMENTWISE, (2,)), (REDUCTIONS, (2,)), (VIEWS, (2,)), (ON_TWO_AXES, (2, 2))],
    ids=["products", "elementwise", "reductions", "views", "two axes"],
)
def test_operators_give_one_devices_values_and_gradients(on_ranks, family, shape):
    expressions = [each.strip() for each in family.replace("\n", ";").split(";")]
    counts = on_ranks(shape, "operators.compare", expressions, 2)[0]
    assert [expression for expression in expressions if not all(counts[expression])] == []


def test_the_table_of_primitives_agrees_with_mindspores_signatures(on_ranks):
    assert on_ranks((2,), "operators.entries_that_disagree_with_mindspore")[0] == []


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_redistribution_and_its_gradient(on_ranks, shape):
    on_ranks(shape, "operators.redistribute_between_layouts", 12)


@pytest.mark.parametrize(
    ("shape", "dtype", "trans_x2", "gather_output"),
    [
        ((2,), "float32", False, False),
        ((2,), "bfloat16", True, True),
        ((2, 1), "float16", True, True),
        ((4,), "float16", True, False),
        ((2, 2), "bfloat16", False, True),
    ],
)
def test_the_fused_operators_and_their_gradients_are_exact(on_ranks, shape, dtype, trans_x2, gather_output):
    on_ranks(shape, "programs.mlp", dtype, trans_x2, gather_output)


@pytest.mark.parametrize("program", ["plain_tensors", "local_parts", "writes_and_copies", "refusals"])
def test_on_two_ranks(on_ranks, program):
    on_ranks((2,), f"programs.{program}")


@pytest.mark.parametrize("program", ["other_layouts", "training", "upstream_style", "example_and_manual"])
def test_on_two_axes(on_ranks, program):
    on_ranks((2, 2), f"programs.{program}")


@pytest.mark.parametrize(("shape", "dtype", "trans_x2"), [((2, 2), "float16", False), ((4,), "bfloat16", True)])
def test_on_ascend_forward_and_backward_are_the_real_primitives(on_ranks, shape, dtype, trans_x2):
    for served, warned in on_ranks(shape, "ascend.fused_primitives", dtype, trans_x2, (8, 256, 256 * shape[-1])):
        assert (served, warned) == ([2, 2], [])


@pytest.mark.parametrize(
    ("dtype", "sizes", "limit"),
    [
        ("float32", (4, 256, 512), "only float16 and bfloat16"),
        ("float16", (4, 6, 8), "local k from 256"),
        ("float16", (4, 256, 511), "shards of one size"),  # only one of the ranks is within the limit on k
    ],
)
def test_on_ascend_a_call_outside_the_limits_falls_back(on_ranks, dtype, sizes, limit):
    for served, warned in on_ranks((2,), "ascend.fused_primitives", dtype, False, sizes):
        assert served == [0, 0]
        assert [limit in each for each in warned] == [True, True]


def test_on_ascend_redistribution_uses_mindspores_collectives(on_ranks):
    names = ["AllGatherIntoTensor", "AllReduce", "AllToAllVSingle", "ReduceScatterTensor"]
    assert on_ranks((2, 2), "ascend.collectives")[0] == [f"DistComm{name}" for name in names]


def test_on_ascend_only_the_first_group_is_fused(on_ranks):
    assert on_ranks((2, 2), "ascend.two_groups") == [1] * 4


def test_mindspores_shape_inference_accepts_each_call_and_agrees(on_ranks):
    calls = on_ranks((2,), "ascend.shape_inference")[0]
    assert len(calls) == 4
    assert [returned for returned, _ in calls] == [inferred for _, inferred in calls]


def test_msrun_is_joined_on_ascend_and_refused_on_a_cpu(on_ranks):
    on_ranks((2,), "ascend.launchers")


@pytest.mark.parametrize("program", ["groups_and_norms", "emulated_primitives"])
def test_on_two_cards(on_ranks, program):
    on_ranks((2,), f"ascend.{program}")
