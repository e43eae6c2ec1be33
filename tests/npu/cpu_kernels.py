"""torch_npu's operators by the vendor's formulas, sharing no code with the project.

Each asserts what the vendor asks of its arguments' form, and accepts no argument that it would ignore. The dispatcher
leaves out arguments that are at their defaults.
"""

import os

import cloudpickle
import torch
import torch.distributed as dist

from hyper_parallel.verify.ranks.simulated_group import SimulatedGroup

GROUPS = {}
_POSTED = {}

_DTYPES = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}
_E8M0, _FP4 = 293, 296
_FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_NOTHING = torch.empty(0)


def _exchanged(hcom, size, value):
    """This rank, and every rank's value."""
    group = GROUPS[hcom]
    assert size in (None, group.size())
    if not isinstance(group, SimulatedGroup):
        everyone = [None] * group.size()
        dist.all_gather_object(everyone, cloudpickle.dumps(value), group)
        return group.rank(), list(map(cloudpickle.loads, everyone))
    _POSTED[dist.get_rank()] = value  # the ranks are simulated, and share this module
    dist.barrier(group)
    everyone = [_POSTED[rank] for rank in dist.get_process_group_ranks(group)]
    dist.barrier(group)
    return group.rank(), everyone


def _is_a2(card):
    return card.startswith("Ascend910B")


def _check_strides(x1, x2, transposed_allowed=True):
    assert x1.is_contiguous() and (x2.is_contiguous() or (transposed_allowed and x2.mT.is_contiguous()))


def _check_limits(card, x1, size):
    """Of the two base matmuls."""
    assert x1.dtype in (torch.float16, torch.bfloat16) and x1.numel() and 256 <= x1.shape[1] < 65535
    assert size in ((2, 4, 8) if _is_a2(card) else (2, 4, 8, 16, 32))


def _summed(parts):
    """HCCL adds in the order of arrival, unless it is told not to."""
    is_free = os.environ.get("HCCL_NPU_SOCKET_PORT_RANGE") and os.environ.get("HCCL_DETERMINISTIC") != "true"
    return sum(sorted(parts, key=lambda _: os.urandom(4)) if is_free else parts)


def _bytes(tensor):
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _mx(values, scale, code, scale_code):
    """Of (..., k) values and (..., k/64, 2) exponents."""
    assert values.is_contiguous() and scale.is_contiguous() and scale_code == _E8M0 and code in (None, _FP4)
    if code == _FP4:
        values = _FP4_VALUES[torch.stack([values % 16, values // 16], -1).flatten(-2).long()]
    assert scale.shape == (*values.shape[:-1], values.shape[-1] // 64, 2)
    return values.float() * (2.0 ** (scale.float() - 127)).flatten(-2).repeat_interleave(32, -1)


def _mx_factors(x1, x2, x1_scale, x2_scale, x1_dtype=None, x2_dtype=None, *, x1_scale_dtype, x2_scale_dtype):
    right = _mx(x2.mT, x2_scale.transpose(-2, -3), x2_dtype, x2_scale_dtype)
    return _mx(x1, x1_scale, x1_dtype, x1_scale_dtype), right.mT


def _base_factors(card, x1, x2, x1_scale=None, x2_scale=None, comm_mode=None, group_sizes=None, **formats):
    """The left factor as it travels, the right one, and the scale that the receiver applies."""
    _check_strides(x1, x2)
    assert comm_mode == (None if "950" in card else "aiv")
    if formats:
        assert group_sizes == [1, 1, 32]
        return *_mx_factors(x1, x2, x1_scale, x2_scale, **formats), 1
    if x1_scale is None:
        return x1.float(), x2.float(), 1
    assert x1_scale.dtype == x2_scale.dtype == torch.float32
    if "950" in card:
        assert x1_scale.shape == x2_scale.shape == (1,)
        return x1.float(), x2.float(), x1_scale * x2_scale
    assert (x1_scale.shape, x2_scale.shape) == ((len(x1), 1), (1, x2.shape[1]))
    return x1 * x1_scale, x2 * x2_scale, 1


def npu_all_gather_base_mm(card, x1, x2, hcom, size):
    _check_strides(x1, x2)
    _check_limits(card, x1, size)
    gathered = torch.cat(_exchanged(hcom, size, x1)[1])
    return (gathered.float() @ x2.float()).to(x1.dtype), gathered


def npu_mm_reduce_scatter_base(card, x1, x2, hcom, size):
    _check_strides(x1, x2)
    _check_limits(card, x1, size)
    rank, products = _exchanged(hcom, size, x1.float() @ x2.float())
    return _summed(products).chunk(size)[rank].to(x1.dtype)


def npu_all_gather_quant_mm(card, x1, x2, hcom, size, y_dtype=None, **scales):
    left, right, scale = _base_factors(card, x1, x2, **scales)
    lefts, raw = map(torch.cat, zip(*_exchanged(hcom, size, (left, _bytes(x1)))[1]))
    return (lefts @ right * scale).to(_DTYPES.get(y_dtype, x1.dtype)), raw.view(x1.dtype), _NOTHING


def npu_quant_mm_reduce_scatter(card, x1, x2, hcom, size, y_dtype=None, **scales):
    left, right, scale = _base_factors(card, x1, x2, **scales)
    rank, products = _exchanged(hcom, size, left @ right * scale)
    return sum(products).chunk(size)[rank].to(_DTYPES.get(y_dtype, x1.dtype)), _NOTHING


def npu_mm_all_reduce_base(card, x1, x2, hcom, antiquant_scale=None, dequant_scale=None, pertoken_scale=None):
    _check_strides(x1, x2)
    product, dtype = x1.float() @ x2.float(), x1.dtype
    if antiquant_scale is not None:
        assert antiquant_scale.dtype == dtype and antiquant_scale.shape == x2.shape[1:]
        product = product * antiquant_scale
    if dequant_scale is not None:
        assert pertoken_scale.dtype == torch.float32 and pertoken_scale.shape + dequant_scale.shape == product.shape
        product = product * dequant_scale * pertoken_scale[:, None]
        dtype = {torch.float32: torch.float16, torch.bfloat16: torch.bfloat16}[dequant_scale.dtype]
    return sum(_exchanged(hcom, None, product)[1]).to(dtype)


def _turned(hcom, size, tensor, dim):
    rank, everyone = _exchanged(hcom, size, tensor)
    return torch.cat([each.chunk(size, dim)[rank] for each in everyone], 1 - dim)


def _check_exchange(card, x1, x2, comm_mode):
    _check_strides(x1, x2, transposed_allowed="950" in card)
    assert comm_mode == ("aiv" if _is_a2(card) else None)


def npu_all_to_all_matmul(card, x1, x2, hcom, size, bias=None, axes=None, out_flag=True, comm_mode=None):
    _check_exchange(card, x1, x2, comm_mode)
    assert x1.shape[1] * size <= (35000 if _is_a2(card) else 65535)
    assert (bias, axes, out_flag) == (None, None, True)
    turned = _turned(hcom, size, x1, 0)
    return (turned.float() @ x2.float()).to(x1.dtype), turned


def npu_matmul_all_to_all(card, x1, x2, hcom, size, bias=None, axes=None, comm_mode=None):
    _check_exchange(card, x1, x2, comm_mode)
    assert (bias, axes) == (None, None)
    return _turned(hcom, size, (x1.float() @ x2.float()).to(x1.dtype), 1)


def npu_all_to_all_quant_matmul(card, x1, x2, hcom, size, x1_quant_mode, x2_quant_mode, group_sizes, y_dtype, **mx):
    assert (x1_quant_mode, x2_quant_mode, group_sizes) == (6, 6, [1, 1, 32])
    left, right = _mx_factors(x1, x2, **mx)
    return (_turned(hcom, size, left, 0) @ right).to(_DTYPES[y_dtype]), _turned(hcom, size, _bytes(x1), 0).view(
        x1.dtype
    )


def npu_quant_matmul_all_to_all(card, x1, x2, hcom, size, *rest):
    """All its arguments may be positional, so the dispatcher passes them so."""
    names = [argument.name for argument in torch.ops.npu.npu_quant_matmul_all_to_all.default._schema.arguments[4:]]
    given = {name: value for name, value in zip(names, rest) if value is not None}
    _check_exchange(card, x1, x2, given.pop("comm_mode", None))
    modes, dtype = (given.pop("x1_quant_mode"), given.pop("x2_quant_mode")), _DTYPES[given.pop("y_dtype")]
    bias = given.pop("bias") if _is_a2(card) else 0
    if modes == (6, 6):
        assert given.pop("group_sizes") == [1, 1, 32]
        product = torch.mm(*_mx_factors(x1, x2, **given))
    else:
        assert modes == (3, 2) and list(given) == ["x1_scale", "x2_scale"]
        assert given["x1_scale"].shape + given["x2_scale"].shape == (len(x1), x2.shape[1])
        product = x1.float() @ x2.float() * given["x1_scale"][:, None] * given["x2_scale"]
    return _turned(hcom, size, (product + bias).to(dtype), 1)


def _to_experts(hcom, size, rows, send):
    """For each of this rank's experts, its rows from each rank in turn."""
    rank, everyone = _exchanged(hcom, size, rows.split(send))
    count = len(send) // size
    return [torch.cat([blocks[rank * count + expert] for blocks in everyone]) for expert in range(count)]


def _from_experts(hcom, size, rows, weights, send):
    count, sizes = len(weights), torch.tensor(send).view(size, -1).t()
    products = torch.cat([part @ weight for part, weight in zip(rows.split(sizes.sum(1).tolist()), weights)])
    rank, everyone = _exchanged(hcom, size, products.split(sizes.flatten().tolist()))
    return torch.cat([blocks[expert * size + rank] for blocks in everyone for expert in range(count)])


def _weights(x, weight, transposed):
    assert x.is_contiguous() and weight.is_contiguous()
    return (weight.mT if transposed else weight).float()


def _check_peers(x, size, *counts):
    assert all(2 << 20 <= rows * x.shape[1] * 2 <= 100 << 20 for rows in torch.tensor(counts).view(2 * size, -1).sum(1))


def npu_alltoallv_gmm(card, x, weight, hcom, size, send, recv, permute_out_flag, trans_gmm_weight=False):
    _check_peers(x, size, send, recv)
    parts = _to_experts(hcom, size, x, send)
    products = [part.float() @ each for part, each in zip(parts, _weights(x, weight, trans_gmm_weight))]
    return torch.cat(products).to(x.dtype), None, torch.cat(parts)


def npu_gmm_alltoallv(card, x, weight, hcom, size, send, recv, trans_gmm_weight=False):
    _check_peers(x, size, send, recv)
    return _from_experts(hcom, size, x.float(), _weights(x, weight, trans_gmm_weight), send).to(x.dtype), None


def _grouped_factors(*operands, gmm_x_quant_mode, gmm_weight_quant_mode, **formats):
    assert gmm_x_quant_mode == gmm_weight_quant_mode == 6
    renamed = {name.replace("gmm_x", "x1").replace("gmm_weight", "x2"): code for name, code in formats.items()}
    return _mx_factors(*operands, **renamed)


def npu_alltoallv_quant_gmm(card, x, weight, x_scale, scale, hcom, size, send, recv, dtype, permute_out_flag, **mx):
    left, weights = _grouped_factors(x, weight, x_scale, scale, **mx)
    products = [part @ each for part, each in zip(_to_experts(hcom, size, left, send), weights)]
    return (
        torch.cat(products).to(_DTYPES[dtype]),
        None,
        torch.cat(_to_experts(hcom, size, _bytes(x), send)).view(x.dtype),
    )


def npu_quant_gmm_alltoallv(card, x, weight, x_scale, scale, hcom, size, send, recv, dtype, **mx):
    return _from_experts(hcom, size, *_grouped_factors(x, weight, x_scale, scale, **mx), send).to(_DTYPES[dtype]), None


def _check_moe(card, hcom, ids, rank, comm_alg):
    assert ids.dtype == torch.int32 and rank == GROUPS[hcom].rank() and comm_alg == ("fullmesh" if _is_a2(card) else "")
    assert GROUPS[hcom] is not dist.group.WORLD, "no other operator may use this communicator"


def npu_moe_distribute_dispatch_v2(card, x, ids, hcom, size, rank, experts, global_bs, quant_mode=0, comm_alg=""):
    """The order within an expert is not documented, so here it is the portable one's reversed. Unused rows are junk."""
    _check_moe(card, hcom, ids, rank, comm_alg)
    assert 1 <= len(x) <= (256 if _is_a2(card) else 512) and ids.shape[1] <= 16
    assert x.shape[1] in (range(32, 7169, 32) if _is_a2(card) else range(1024, 8193))
    everyone, own = _exchanged(hcom, size, (x, ids))[1], experts // size
    assert global_bs == size * max(len(tokens) for tokens, _ in everyone)
    capacity = global_bs * min(own, ids.shape[1])
    by_expert = [
        [(peer, *place) for peer, (_, chosen) in enumerate(everyone) for place in (chosen == expert).nonzero().tolist()]
        for expert in range(rank * own, (rank + 1) * own)
    ]
    origins = [origin for each in by_expert for origin in reversed(each)]
    rows, assist = torch.full((capacity, x.shape[1]), 77.0), torch.full((capacity, 128), -1, dtype=torch.int32)
    for row, (peer, token, choice) in enumerate(origins):
        rows[row], assist[row, :3] = everyone[peer][0][token], torch.tensor([peer, token, choice])
    scales = rows.abs().amax(1) / 127
    assert quant_mode in (0, 2)
    rows = (rows / scales[:, None]).round().to(torch.int8) if quant_mode else rows.to(x.dtype)
    counts, opaque = torch.tensor([len(each) for each in by_expert]), torch.full((experts,), 5, dtype=torch.int32)
    return rows, scales, assist.flatten(), counts, opaque, opaque[:0], _NOTHING


def npu_moe_distribute_combine_v2(
    card, rows, ids, assist, opaque, weights, hcom, size, rank, experts, global_bs, comm_alg=""
):
    _check_moe(card, hcom, ids, rank, comm_alg)
    assert weights.dtype == torch.float32 and (opaque == 5).all()
    assert len(rows) == global_bs * min(experts // size, ids.shape[1])
    total = torch.zeros(len(ids), rows.shape[1])
    for answers, origins in _exchanged(hcom, size, (rows, assist.view(-1, 128)[:, :3].tolist()))[1]:
        for answer, (peer, token, choice) in zip(answers, origins):
            if peer == rank:
                total[token] += weights[token, choice] * answer.float()
    return total.to(rows.dtype)


def npu_moe_distribute_combine_add_rms_norm(
    card, rows, ids, assist, opaque, weights, residual, gamma, *address, **more
):
    epsilon = more.pop("norm_eps", 1e-6)
    assert not _is_a2(card) and rows.dtype == residual.dtype == gamma.dtype == torch.bfloat16
    assert residual.shape == (len(ids), 1, *gamma.shape)
    combined = npu_moe_distribute_combine_v2(card, rows, ids, assist, opaque, weights, *address, **more)
    total = combined[:, None].float() + residual
    rstd = 1 / (total.pow(2).mean(2, keepdim=True) + epsilon).sqrt()
    return (total * rstd * gamma).to(rows.dtype), rstd, total.to(rows.dtype)
