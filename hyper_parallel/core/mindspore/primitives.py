"""Which rule each MindSpore primitive goes through, and what that rule calls its arguments.

An entry lists the primitive's arguments in order. Those after ``*`` reach the rule by keyword. One that begins with
``-`` does not bear on the layout, and reaches the primitive alone; so do any after ``...``. An argument that is not
listed must be None or False.
"""

from typing import NamedTuple


class Entry(NamedTuple):
    rule: str
    positional: tuple[str, ...]
    names: tuple[str, ...]
    open_ended: bool


PRIMITIVES: dict[str, Entry] = {}

#: MindSpore's keywords, as the entries spell them.
SPELLINGS = {"axis": "dim", "keep_dims": "keepdim", "keepdims": "keepdim", "exponent": "other", "src": "other"}


def _add(arguments: str, **by_rule: str) -> None:
    words = arguments.removesuffix("...").split()
    positional = words[: words.index("*")] if "*" in words else words
    names = tuple(word for word in words if word != "*")
    for rule, primitives in by_rule.items():
        for primitive in primitives.split():
            PRIMITIVES[primitive] = Entry(rule, tuple(positional), names, arguments.endswith("..."))


# Products
_add("input other", matmul="MatMulExt", mm="Mm", bmm="BatchMatMulExt", dot="Dot", mv="Mv", outer="Outer")
_add("input weight bias", linear="Dense")
_add("input mat1 mat2 * beta alpha", addmm="Addmm")
_add("input batch1 batch2 * beta alpha", baddbmm="Baddbmm")

# Elementwise
_add(
    "input other * alpha",
    add="Add AddExt AddScalar",
    sub="Sub SubExt SubScalar",
    add_="InplaceAddExt InplaceAddsExt AssignAdd",
    sub_="InplaceSubExt InplaceSubScalar AssignSub",
)
_add(
    "input other * rounding_mode",
    div="Div Divs DivMod DivMods RealDiv",
    div_="InplaceDiv InplaceDivs InplaceDivMod InplaceDivMods",
)
_add(
    "input other",
    mul="Mul Muls",
    mul_="InplaceMul InplaceMuls",
    pow="Pow PowTensorScalar PowScalarTensor",
    floor_divide="FloorDiv FloorDivScalar",
    remainder="FloorMod RemainderTensorScalar RemainderTensorTensor RemainderScalarTensor",
    fmod="Mod FmodScalar FmodTensor",
    atan2="Atan2 Atan2Ext",
    maximum="Maximum",
    minimum="Minimum",
    logaddexp="LogAddExp",
    xlogy="Xlogy XLogYScalarOther XLogYScalarSelf",
    eq="Equal EqScalar",
    ne="NotEqual",
    lt="Less LessScalar",
    le="LessEqual",
    gt="Greater",
    ge="GreaterEqual GreaterEqualScalar",
    logical_and="LogicalAnd",
    logical_or="LogicalOr",
    logical_xor="LogicalXor",
    bitwise_and="BitwiseAnd BitwiseAndTensor BitwiseAndScalar",
    bitwise_or="BitwiseOr BitwiseOrTensor BitwiseOrScalar",
    bitwise_xor="BitwiseXor BitwiseXorTensor BitwiseXorScalar",
)
_add("input other ...", isclose="IsClose", copy_="InplaceCopy Assign")
_add("input min max", clamp="ClampScalar ClampTensor")
_add("condition input other", where="Select")
_add("input mask value", masked_fill="MaskedFill MaskedFillScalar")
_add("input end weight", lerp="Lerp LerpScalar")
_add("input tensor1 tensor2 * -value", addcmul="Addcmul AddcmulExt", addcdiv="Addcdiv AddcdivExt")
_add("input value", fill_="InplaceFillScalar InplaceFillTensor")
_NAMED_AS_THEIR_RULES = """Abs Ceil Cos Cosh Erf Erfc Erfinv Exp Exp2 Expm1 Floor Frac Log Log10 Log1p Log2 Logit
Neg ReLU ReLU6 Reciprocal Round Rsqrt Sigmoid Sign SiLU Sin Sinh Softsign Sqrt Square Tan Tanh Trunc
IsFinite IsInf IsNan IsNegInf"""
_add("input ...", **{name.lower(): name for name in _NAMED_AS_THEIR_RULES.split()})
_add(
    "input ...",
    acos="ACos AcosExt",
    acosh="Acosh AcoshExt",
    asin="Asin AsinExt",
    asinh="Asinh AsinhExt",
    atan="Atan AtanExt",
    atanh="Atanh",
    gelu="GeLU GeluExt FastGeLU",
    elu="Elu EluExt",
    selu="SeLU SeLUExt",
    celu="CeLU",
    mish="Mish MishExt",
    leaky_relu="LeakyReLUExt",
    softplus="Softplus SoftplusExt",
    hardtanh="Hardtanh",
    hardswish="HSwish",
    hardsigmoid="HSigmoid",
    hardshrink="HShrink",
    softshrink="SoftShrink",
    nan_to_num="NanToNum",
    logical_not="LogicalNot",
    bitwise_not="BitwiseNot",
)

# Reductions, and operators along one dimension
_add("input * dim keepdim dtype", sum="SumExt", mean="MeanExt", prod="ProdExt")
_add(
    "input * dim keepdim",
    sum="ReduceSum",
    mean="ReduceMean",
    prod="ReduceProd",
    amax="ReduceMax",
    amin="ReduceMin",
    max="Max MaxDim ArgMaxWithValue",
    min="Min MinDim ArgMinWithValue",
    all="ReduceAll",
    any="ReduceAny DeprecatedReduceAny Any AnyExt",
    argmax="ArgMaxExt",
    argmin="ArgMinExt",
    logsumexp="LogSumExp",
)
_add("input * dim -output_type", argmax="Argmax", argmin="Argmin")
_add("input * dim correction keepdim", var="Var", std="Std")
_add("input * dim dtype", cumsum="CumsumExt")
_add("input * dim -exclusive -reverse", cumsum="CumSum")
_add("input * dim -dtype", softmax="Softmax", log_softmax="LogSoftmax LogSoftmaxExt")

# Copies and views
_add("input", clone="Clone", contiguous="Contiguous", detach="StopGradient", t="TExt", zero_="InplaceZero")
_add("input * dtype ...", to="Cast ToDtype")
_add("input ...", zeros_like="ZerosLike ZerosLikeExt", ones_like="OnesLike OnesLikeExt", full_like="FullLike")
_add("input * dim", unbind="UnstackExtView")
_add("input dim index", select="SelectExtView")
_add("input dim0 dim1", transpose="TransposeExtView")
_add("input dim", unsqueeze="ExpandDims ExpandDimsView")
_add("input * start_dim end_dim", flatten="FlattenExt")
_add("input dim start length", narrow="Narrow NarrowView")
_add("input chunks * dim", chunk="Chunk ChunkView")
_add("input split_size * dim", split="SplitTensor SplitTensorView SplitWithSize SplitWithSizeView")
_add("tensors * dim", cat="Concat", stack="StackExt")
