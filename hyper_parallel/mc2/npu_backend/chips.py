"""For each kernel and chip, the torch_npu operator that runs it, and the calls that the vendor documents for it.

The facts are those of torch_npu 2.13's documentation, and of CANN's for the all-to-all operators on A2 and 950.
torch_npu's own shape functions check none of them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

#: By the beginning of a device's name.
CHIPS = {"Ascend910B": "A2", "Ascend910_93": "A3", "Ascend910_95": "950", "Ascend950": "950"}

HALVES = ("float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
FP4 = "float4_e2m1fn_x2"
#: One scale for each operand; one for each token and each channel, or fewer; an E8M0 scale for each 32 along k.
SCALES = ("tensor", "token", "mx")

_ANY = range(1, 2**31)


@dataclass(frozen=True)
class Form:
    """One documented way to call an operator."""

    operator: str
    ranks: Collection[int]
    #: The values allowed for each of a case's figures.
    sizes: Mapping[str, range]
    #: Of the two operands.
    dtypes: Collection[tuple[str, str]] = tuple(zip(HALVES, HALVES))
    scales: Collection[str | None] = (None,)
    outputs: Collection[str] = HALVES
    comm_mode: str | None = None
    #: A model's calls of all forms that say so must use one communicator.
    one_communicator: bool = False
    options: Mapping[str, str] = field(default_factory=dict)


def _powers(first: int, last: int) -> tuple[int, ...]:
    return tuple(2**power for power in range(11) if first <= 2**power <= last)


def _int8(operator: str, ranks: Collection[int], sizes: Mapping[str, range], comm_mode: str | None = "aiv") -> Form:
    return Form(operator, ranks, sizes, [("int8", "int8")], ("tensor", "token"), comm_mode=comm_mode)


def _fp8(operator: str, ranks: Collection[int], sizes: Mapping[str, range], *scales: str) -> Form:
    pairs = [(first, second) for first in FP8 for second in FP8]
    return Form(operator, ranks, sizes, pairs, scales, (*HALVES, "float32"))


def _mx(operator: str, ranks: Collection[int], sizes: Mapping[str, range]) -> Form:
    """Scales come in pairs along k. The vendor pads an odd one out; this back end does not."""
    form, k = _fp8(operator, ranks, sizes, "mx"), sizes["k"]
    return replace(form, dtypes=[*form.dtypes, (FP4, FP4)], sizes={**sizes, "k": range(max(k.start, 64), k.stop, 64)})


_GATHER = {"m": _ANY, "k": range(256, 65535), "n": _ANY}
_SCATTER_950 = {**_GATHER, "MB of product": range(4097)}
_SHORT_K = {"m": _ANY, "k": range(1, 65536), "n": _ANY}
_EXCHANGE = {"m": _ANY, "k on all ranks": range(2, 65536), "n": _ANY}
_GROUPED = {
    **dict.fromkeys(("m", "rows received"), range(1, 52428800)),
    **dict.fromkeys("kn", range(1, 65536)),
    "experts": range(1, 257),
    "experts on a rank": range(1, 33),
}
_MOE = {"top_k": range(1, 17), "experts": range(1, 1025)}
_TO_8, _TO_16, _TO_64 = _powers(2, 8), _powers(2, 16), _powers(2, 64)

Forms = dict[str, list[Form]]


def _base(operator: str, newer: str, sizes_950: Mapping[str, range]) -> Forms:
    return {
        "A2": [Form(operator, _TO_8, _GATHER, one_communicator=True)],
        "A3": [Form(operator, _powers(2, 32), _GATHER)],
        "950": [Form(newer, _TO_64, sizes_950)],
    }


def _base_quantised(operator: str, sizes_950: Mapping[str, range]) -> Forms:
    int8 = [_int8(operator, _TO_8, _GATHER)]
    return {
        "A2": int8,
        "A3": int8,
        "950": [_fp8(operator, _TO_64, sizes_950, "tensor"), _mx(operator, _TO_64, sizes_950)],
    }


def _exchanging(operator: str, sizes: Mapping[str, range]) -> Forms:
    newer = [Form(operator, _TO_16, sizes)]
    return {"A2": [Form(operator, _TO_8, sizes, comm_mode="aiv")], "A3": newer, "950": newer}


def _grouped(operator: str, sent: str) -> Forms:
    return {"A3": [Form(operator, _powers(8, 128), {**_GROUPED, sent: range(2, 2**31)})]}


def _grouped_quantised(operator: str) -> Forms:
    """Its per-tensor form takes hifloat8 only, which torch has no dtype for."""
    return {"950": [replace(_mx(operator, _powers(2, 256), _GROUPED), outputs=HALVES)]}


def _moe(operator: str) -> Forms:
    a2 = {**_MOE, "m": range(1, 257), "k": range(32, 7169, 32)}
    a3 = {**_MOE, "m": range(1, 513), "k": range(1024, 8193)}
    return {
        "A2": [Form(operator, (*range(2, 9), *_powers(16, 256)), a2, options={"comm_alg": "fullmesh"})],
        "A3": [Form(operator, range(2, 769), a3)],
    }


_ALL_REDUCE = Form("npu_mm_all_reduce_base", _powers(1, 8), dict.fromkeys("mkn", _ANY), one_communicator=True)
_QUANT_ALL_REDUCE = replace(_ALL_REDUCE, sizes={**_SHORT_K, "n": range(1, 65536)})

FORMS: dict[str, Forms] = {
    "all_gather_matmul": _base("npu_all_gather_base_mm", "npu_all_gather_quant_mm", _GATHER),
    "matmul_reduce_scatter": _base("npu_mm_reduce_scatter_base", "npu_quant_mm_reduce_scatter", _SCATTER_950),
    "matmul_all_reduce": {"A2": [_ALL_REDUCE]},
    "all_to_all_matmul": _exchanging("npu_all_to_all_matmul", _EXCHANGE),
    "matmul_all_to_all": _exchanging("npu_matmul_all_to_all", _SHORT_K),
    "all_gather_quant_matmul": _base_quantised("npu_all_gather_quant_mm", _GATHER),
    "quant_matmul_reduce_scatter": _base_quantised("npu_quant_mm_reduce_scatter", _SCATTER_950),
    "quant_matmul_all_reduce": {
        "A2": [
            replace(_QUANT_ALL_REDUCE, dtypes=[("int8", "int8")], scales=("tensor", "token")),
            *(
                replace(_QUANT_ALL_REDUCE, dtypes=[(half, "int8")], scales=("tensor", "token"), outputs=[half])
                for half in HALVES
            ),
        ]
    },
    "all_to_all_quant_matmul": {"950": [_mx("npu_all_to_all_quant_matmul", _TO_16, {**_EXCHANGE, "k": _ANY})]},
    "quant_matmul_all_to_all": {
        "A2": [_int8("npu_quant_matmul_all_to_all", _TO_8, _SHORT_K)],
        "950": [
            _fp8("npu_quant_matmul_all_to_all", _TO_16, _SHORT_K, "tensor", "token"),
            _mx("npu_quant_matmul_all_to_all", _TO_16, _SHORT_K),
        ],
    },
    "all_to_all_v_grouped_matmul": _grouped("npu_alltoallv_gmm", "MB of rows"),
    "grouped_matmul_all_to_all_v": _grouped("npu_gmm_alltoallv", "MB of product"),
    "all_to_all_v_quant_grouped_matmul": _grouped_quantised("npu_alltoallv_quant_gmm"),
    "quant_grouped_matmul_all_to_all_v": _grouped_quantised("npu_quant_gmm_alltoallv"),
    "moe_dispatch": _moe("npu_moe_distribute_dispatch_v2"),
    "moe_combine": _moe("npu_moe_distribute_combine_v2"),
}

#: torch_npu's other operators that take a communicator, and why no kernel calls them.
UNUSED = {
    "npu_moe_distribute_dispatch": "Its `_v2` is used",
    "npu_moe_distribute_combine": "Its `_v2` is used",
    "npu_moe_distribute_combine_add_rms_norm": "`moe_combine`, then torch's `add` and `rms_norm`, give the same",
    "npu_attention_to_ffn": "It returns nothing, and so has no layout or golden",
    "npu_ffn_to_attention": "It returns nothing, and so has no layout or golden",
    "_npu_distribute_barrier": "It computes nothing",
}


def chip_of(device_name: str) -> str | None:
    return next((chip for prefix, chip in CHIPS.items() if device_name.startswith(prefix)), None)
