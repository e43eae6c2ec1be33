# ruff: noqa: RUF001, RUF002
"""The words and the punctuation that documents use, in either language."""

import re

SHAPE_TABLES = ("TEST_SHAPES", "GENERAL_SHAPES")
CASE_TABLES = (*SHAPE_TABLES, "BOUNDARY_VALUES")
TABLES = ("SUPPORTED_DTYPES", *CASE_TABLES)
#: Other titles over a list or a pipe table of rows.
TABLE_TITLES = {
    "TEST_SHAPES": r"test[ _]shapes|TEST_CASES|regular shapes|(?:常规|典型)\s*(?:形状|shape|用例)",
    "GENERAL_SHAPES": r"general[ _](?:shapes|cases)|泛化\s*(?:形状|shape|用例)",
    "BOUNDARY_VALUES": r"boundary[ _](?:values|cases)|边界值(?:测试)?|边界用例",
}
SETTINGS = ("INPUT_LOW", "INPUT_HIGH", "BOUNDARY_SHAPE")

#: The names under which a labelled expression is kept.
CALL, REFERENCE = "NPU_CALL", "CPU_REF"

#: What documents use without importing it.
USUAL_MODULES = {
    **{name: name for name in ("torch", "math", "numpy", "torch_npu", "ascend_kernel")},
    **{"F": "torch.nn.functional", "nn": "torch.nn", "np": "numpy", "dataclass": "dataclasses"},
}

BENCHMARK_HEADING = re.compile(r"标杆|基准|基线|参考|benchmark|baseline|reference|golden", re.I)
USAGE_HEADING = re.compile(r"使用|用法|示例|注意|usage|example|how to|\bnotes\b", re.I)
#: Code that can only be the operator under test.
DEVICE_CODE = re.compile(r"torch\.ops\.(?!aten\b|load_library)|torch_npu\.|ascend_kernel\.|\.npu\(")

_WORDS = {
    CALL: r"NPU[\w ]{0,8}?调用(?:方式|方法)?|(?:算子)?调用(?:方式|方法)|算子调用"
    r"|(?:NPU|operator|kernel|device)[ _-]?(?:call|invocation)(?: method)?",
    REFERENCE: r"(?:CPU|PyTorch)[\w ]{0,8}?(?:参考|标杆)(?:实现)?|参考实现|标杆实现"
    r"|(?:CPU|PyTorch)(?: \w+)?[ _-]?(?:reference|ref|golden|baseline)(?: implementation)?",
}
_BARE = {CALL: r"call|调用", REFERENCE: r"reference(?: implementation)?|golden|参考|标杆"}
_LABELS = {
    role: re.compile(
        rf"[\s>*_`|+-]*(?:\d+[.)、]\s*)?[*_`]*(?:{words}|(?:{_BARE[role]})(?![\s]*=))[*_`]*\s*(?:[(（][^()（）]*[)）])?"
        r"[*_`]*\s*[=:：＝|](?:\*\*)?\s*(.*)",
        re.I,
    )
    for role, words in _WORDS.items()
}
_MENTIONS = {
    role: re.compile(rf"(?:{words})(?![a-z])|^[\W\d]*(?:{_BARE[role]})(?![a-z])", re.I)
    for role, words in _WORDS.items()
}

_ERROR_NAME = re.compile(
    r"(?:Runtime|Value|Type|Index|Key|Assertion|NotImplemented|Overflow|ZeroDivision)Error|Exception"
    r"|[A-Z]+_ERR(?:OR)?_[A-Z0-9_]+|[A-Z_]+_FAILED"
)
ERROR_CODE = re.compile(r"\b(?:[A-Z]+_ERR(?:OR)?_[A-Z0-9_]+|[A-Z_]+_FAILED|[A-Z]\w+Error)\b")
#: torch_npu's messages give aclnn's codes by number.
ERROR_NUMBERS = {"ACLNN_ERR_PARAM_NULLPTR": "161001", "ACLNN_ERR_PARAM_INVALID": "161002"}
#: The machine has failed, which is no refusal of an input.
BREAKDOWN = re.compile(
    r"device (?:is |was |has been )?(?:lost|unavailable|not found|error)|out of memory|CUDA error|driver error"
    r"|illegal (?:memory|instruction)|ai ?(?:core|vector) (?:error|exception|timeout)|timed out|\b507\d{3}\b",
    re.I,
)
_ERROR_WORDS = re.compile(
    r"\b(?:must|should|expected to) (?:fail|raise|throw|be (?:rejected|refused))\b|\bexpect(?:s|ed)?[ _](?:an )?error$"
    r"|^(?:error|raises?(?: \w+)?)$|(?<![不无])(?:应该?|必须|预期|期望)(?:报错|失败|抛)|^报错$",
    re.I,
)
ERROR_KEY = re.compile(r"(?:expect(?:s|ed)?|should)_?(?:error|exception|raise|fail\w*)|raises|error", re.I)

_PUNCTUATION = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},
    **str.maketrans("【】、。−–\u3000\u00a0", "[],.--  ", "\u200b\ufeff"),
}
_TEXT = re.compile(
    r"""(?P<kept>'''.*?'''|\"\"\".*?\"\"\"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\#[^\n]*)"""
    r"""|[“”＂]{3}(?P<long>.*?)[“”＂]{3}|[“”＂](?P<double>[^“”＂\n]*)[“”＂]|[‘’＇](?P<single>[^‘’＇\n]*)[‘’＇]"""
    r"""|(?P<comment>＃[^\n]*)|[^\x00-\x7f]""",
    re.S,
)


def with_ascii_punctuation(code: str) -> str:
    """Python as a Chinese keyboard or a word processor writes it. Strings and comments stay as they are."""

    def repaired(match: re.Match[str]) -> str:
        if match.lastgroup in ("double", "single"):
            return repr(match[match.lastgroup])
        if match.lastgroup == "long":
            return f'"""{match["long"]}"""'
        if match.lastgroup == "comment":
            return f"#{match[0][1:]}"
        return match[0] if match.lastgroup == "kept" else match[0].translate(_PUNCTUATION)

    return _TEXT.sub(repaired, code)


def split_label(line: str) -> tuple[str, str] | None:
    """The role and the rest of a line such as ``CPU 参考：torch.exp(x)``."""
    matches = ((role, label.match(line)) for role, label in _LABELS.items())
    return next(((role, match[1].strip()) for role, match in matches if match), None)


def role_named_in(words: str) -> str | None:
    """Which of the call and the reference these words introduce; None for both or neither."""
    roles = [role for role, mention in _MENTIONS.items() if mention.search(words)]
    return roles[0] if len(roles) == 1 else None


def names_an_error(text: str) -> bool:
    return bool(_ERROR_NAME.fullmatch(text.strip()) or _ERROR_WORDS.search(text.strip()))


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", name).lower()
