# ruff: noqa: RUF001
"""What a document's run has to say, in English and in Chinese."""

from collections.abc import Sequence
from typing import Any

from ...results.documents import Phrasebook

_ADAPT = "; write make_inputs(row, dtype) in an --adapter", "；请在 --adapter 中编写 make_inputs(row, dtype)"


def _adapt(english: str, chinese: str) -> tuple[str, str]:
    return english + _ADAPT[0], chinese + _ADAPT[1]


def _of_role(role: str, chinese: str) -> dict[str, tuple[str, str]]:
    return {
        f"{role}-missing": (
            f"the document gives no {role}; add --{role} EXPR, or {role}(*inputs) in an --adapter",
            f"文档未给出{chinese}；请添加 --{role} EXPR，或在 --adapter 中定义 {role}(*inputs)",
        ),
        f"{role}-inputs": _adapt(
            f"the {role} takes ({{wants}}), and the case has {{count}} input(s)",
            f"{chinese}的参数为 ({{wants}})，而用例有 {{count}} 个输入",
        ),
        f"{role}-unknown-names": (
            f"the {role} ({{origin}}) uses {{names}}, which nothing defines; give --{role} in x and dtype, "
            "or an --adapter",
            f"{chinese}（{{origin}}）使用了未定义的 {{names}}；请用 x 和 dtype 写出 --{role}，或提供 --adapter",
        ),
        f"{role}-no-input": (
            f"the {role} ({{origin}}) is an example that does not use the case's input; give --{role} or an --adapter",
            f"{chinese}（{{origin}}）只是示例，未使用用例的输入；请提供 --{role} 或 --adapter",
        ),
    }


_NOT_RUN = {
    **_of_role("call", "算子调用"),
    **_of_role("reference", "参考实现"),
    "unregistered": (
        "{name} is not registered here; run on an NPU where it is installed, with --device npu, or give a --call "
        "that runs on this machine",
        "本机未注册 {name}；请在已安装该算子的 NPU 上用 --device npu 运行，或提供可在本机运行的 --call",
    ),
    "absent": (
        "it needs a device or a package that is absent ({error}); an NPU operator needs an NPU and --device npu",
        "缺少所需的设备或软件包（{error}）；NPU 算子需要 NPU 和 --device npu",
    ),
    "as-written": ("{text}", "{text}"),
    "no-device": ("no {device} can be used ({error})", "没有可用的 {device}（{error}）"),
    "syntax": ("line {line} is not valid Python: {error}", "第 {line} 行不是合法的 Python：{error}"),
    "statement": ("line {line} cannot run: {error}", "第 {line} 行无法执行：{error}"),
    "unloadable": ("the code cannot be used: {error}", "代码无法使用：{error}"),
    "row-error": ("the row cannot be evaluated: {error}", "该行无法求值：{error}"),
    "row-in-words": _adapt("the row is given in words", "该行仅有文字描述"),
    "row-with-more": _adapt("the row says more than a shape", "该行除 shape 外还有其他含义"),
    "row-of-parameters": _adapt("the row is neither a shape nor a value of x", "该行既不是 shape，也不是 x 的取值"),
    "unknown-dtype": _adapt("{dtype!r} is not a dtype, so give --dtype", "{dtype!r} 不是 dtype，可用 --dtype 指定"),
    "inputs-raised": ("make_inputs raised {error}", "make_inputs 抛出 {error}"),
    "inputs-none": ("make_inputs returned no inputs for the row", "make_inputs 未对该行返回输入"),
    "reference-raised": ("the reference raised {error}", "参考实现抛出 {error}"),
    "reference-ended": (
        "the reference or make_inputs did not end well: {error}",
        "参考实现或 make_inputs 异常：{error}",
    ),
    "comparison-ended": ("the comparison did not end well: {error}", "比对未正常结束：{error}"),
    "not-finite": (
        "the reference is NaN or infinite throughout; give an --input-range inside the operator's domain",
        "参考结果全为 NaN 或无穷；请用 --input-range 指定算子定义域内的范围",
    ),
    "no-output": ("the reference returns nothing to compare", "参考实现没有可比对的输出"),
    "empty": ("every output of the reference is empty", "参考实现的输出全部为空"),
    "range-outside": ("{dtype} cannot hold the range [{low:g}, {high:g}]", "{dtype} 无法表示范围 [{low:g}, {high:g}]"),
    "value-outside": ("{dtype} cannot hold the value {value}", "{dtype} 无法表示数值 {value}"),
    "too-large": (
        "the shape {shape} is too large: it needs about {needed:,.1f} GB of memory, and {free:,.1f} GB is free",
        "shape {shape} 过大：约需 {needed:,.1f} GB 内存，可用 {free:,.1f} GB",
    ),
    "out-of-memory": ("the case is too large for this machine's free memory", "用例过大，超出本机可用内存"),
    "not-waited-for": ("it seems to hang as an earlier case did, and was stopped early", "疑似同样挂起，已提前终止"),
    "too-many-hangs": ("the {count} cases before it all hung", "此前连续 {count} 个用例挂起"),
}
_FAULTS = {
    "title-mismatch": ("the result differs from the reference", "结果与参考实现不一致"),
    "title-not-refused": ("an input that must be refused is accepted", "应被拒绝的输入被接受"),
    "title-raised": ("the call raises an error", "算子调用抛出异常"),
    "title-crash": ("the call kills its process", "算子调用导致进程退出"),
    "title-hang": ("the call hangs", "算子调用挂起"),
    "call-raised": ("the call raised {error}", "算子调用抛出 {error}"),
    "call-crash": ("during the call, {error}", "算子调用期间：{error}"),
    "call-hang": ("the call did not return in {seconds:g} s", "算子调用在 {seconds:g} 秒内未返回"),
    "not-refused": ("the row expects an error, and the call returned", "该行预期报错，但算子调用正常返回"),
    "output": ("output {number}: ", "输出 {number}："),
    "output-count": (
        "the call returns {actual} output(s), the reference {golden}",
        "算子返回 {actual} 个输出，参考为 {golden} 个",
    ),
    "output-dtype": ("the call returns {actual}, the reference {golden}", "算子返回 {actual}，参考实现返回 {golden}"),
    "call-none": (
        "the call returns None; for an operator that works in place, write (op(x), x)[1]",
        "算子调用返回 None；原地算子请写成 (op(x), x)[1]",
    ),
    "reference-none": ("the call returns a tensor, the reference None", "算子返回张量，参考实现返回 None"),
    "near-zero": (
        "every error over the limit is rounding noise at a result near zero",
        "超限误差均为接近零的结果上的舍入噪声",
    ),
    "more-exact": (
        "the call is more exact than the reference: it is nearer to the reference's own result in float64, so compute "
        "the reference in a wider type",
        "算子比参考实现更精确：它更接近参考实现在 float64 下的结果，请用更高精度计算参考实现",
    ),
    "standard-helps": ("; the case passes with --standard {name}", "；使用 --standard {name} 时该用例通过"),
    "range-helps": ("; an --input-range can avoid such results", "；可用 --input-range 避开此类结果"),
    "line": ("line {line}", "第 {line} 行"),
}
_NOTES = {
    "other-shape": ("the usual shape was refused, so another was used", "默认 shape 不被接受，已改用其他 shape"),
    "narrower-range": (
        "on the assumed range only rounding noise near zero was over the limit, so a narrower range decided",
        "在假定范围上仅有接近零处的舍入噪声超限，故以更窄的范围判定",
    ),
    "wider-reference": (
        "the call returns {actual}, the reference {golden}",
        "算子返回 {actual}，参考实现返回 {golden}",
    ),
    "non-finite": (
        "NaN or infinity matches the reference's and is left out of the figures",
        "NaN 或无穷与参考一致，未计入指标",
    ),
    "inputs-differ": ("the call or the reference modifies its inputs", "算子调用或参考实现修改了输入"),
    "refused-as-expected": ("refused as expected, with {error}", "按预期报错：{error}"),
}
_WARNINGS = {
    "self-designed": ("There is no case document: the cases are self-designed.", "没有用例文档：用例为自行设计。"),
    "few": (
        "The document has {own} cases, fewer than {least}. None was added, since its rows cannot be read.",
        "文档仅有 {own} 个用例，少于 {least} 个。因无法解读其各行，未补充用例。",
    ),
    "few-added": (
        "The document has {own} cases, fewer than {least}. {added} self-designed ones were added, and are marked so.",
        "文档仅有 {own} 个用例，少于 {least} 个。已补充 {added} 个自行设计的用例并加以标注。",
    ),
    "no-dtypes": (
        "The document has no SUPPORTED_DTYPES, so {used} are used.",
        "文档没有 SUPPORTED_DTYPES，故使用 {used}。",
    ),
    "other-dtypes": (
        "This run is for {asked}; the document lists {declared}.",
        "本次仅运行 {asked}；文档列出的是 {declared}。",
    ),
    "other-table": (
        "{name} (line {line}) is not a known table, and is not run.",
        "{name}（第 {line} 行）不是已知的表，未运行。",
    ),
    "rivals": (
        "{taken} is used, but {others} might have been meant; {flag} NAME chooses.",
        "已使用 {taken}，但也可能是指 {others}；可用 {flag} NAME 指定。",
    ),
    "identical": (
        "The call is the reference itself, so a pass says nothing about the operator.",
        "算子调用与参考实现相同，通过并不能说明算子正确。",
    ),
    "register-name": (
        "register.cpp does not define {name}; it has {registered}.",
        "register.cpp 未定义 {name}；其中有 {registered}。",
    ),
    "op-host-name": ("op_host ({files}) does not mention {op}.", "op_host（{files}）中未出现 {op}。"),
    "op-host-refuses": (
        "The document lists {dtypes}, but op_host accepts only {accepted}.",
        "文档列出了 {dtypes}，但 op_host 仅接受 {accepted}。",
    ),
    "op-host-accepts": (
        "op_host accepts {dtypes}, which the document does not list.",
        "op_host 接受 {dtypes}，但文档未列出。",
    ),
}
_CONCLUSIONS = {
    "unfinished": (
        "{op}: {count} of {total} cases were not run: {why}",
        "{op}：{total} 个用例中 {count} 个未运行：{why}",
    ),
    "unfinished-mostly": (
        "{op}: {count} of {total} cases were not run, most often because {why}",
        "{op}：{total} 个用例中 {count} 个未运行，最常见的原因：{why}",
    ),
    "nothing-compared": ("{op}: no case has a finite value to compare", "{op}：所有用例都没有可比对的有限值"),
    "all-passed": ("All passed: {total} of {total} cases.", "全部通过：共 {total} 个用例。"),
    "some-failed": (
        "The operator fails {failed} of {total} cases; {passed} passed and {not_run} were not run.",
        "{total} 个用例中 {failed} 个失败，{passed} 个通过，{not_run} 个未运行。",
    ),
    "no-verdict": (
        "The operator is not verified: of {total} cases, {not_run} were not run and {passed} passed.",
        "算子未完成验证：{total} 个用例中 {not_run} 个未运行，{passed} 个通过。",
    ),
    "unread": (
        "The operator is not verified: all {total} cases passed, but some of the document was not checked.",
        "算子未完成验证：{total} 个用例均通过，但文档仍有部分内容未检查。",
    ),
    "dtype-unmeasured": (
        "{dtype}: {passed} of {total} passed; no error was measured.",
        "{dtype}：通过 {passed}/{total}，未测得误差数据。",
    ),
    "dtype-exact": (
        "{dtype}: {passed} of {total} passed, equal to the reference in every element.",
        "{dtype}：通过 {passed}/{total}，与参考实现逐元素相等。",
    ),
    "dtype-worst": (
        "{dtype}: {passed} of {total} passed; MERE is at most {mere:.2e}, and MARE {mare:.2e}, in {case}.",
        "{dtype}：通过 {passed}/{total}；MERE 最大 {mere:.2e}，MARE 最大 {mare:.2e}（{case}）。",
    ),
    "sizes-pass": (
        "Every shape that ran passes, from {least:,} to {most:,} elements.",
        "已运行的 shape 均通过，元素数 {least:,} 至 {most:,}。",
    ),
    "sizes-fail": (
        "Every shape that ran fails, from {least:,} to {most:,} elements.",
        "已运行的 shape 均失败，元素数 {least:,} 至 {most:,}。",
    ),
    "sizes-large": (
        "Size matters: all pass up to {good:,} elements, and all fail from {bad:,}.",
        "失败与规模有关：不超过 {good:,} 个元素时均通过，{bad:,} 个及以上均失败。",
    ),
    "sizes-some": ("Only some shapes fail: {shapes}.", "仅部分 shape 失败：{shapes}。"),
    "sizes-no-matter": (
        "Each failing shape also passes with another dtype or other inputs: {shapes}.",
        "失败的 shape 在其他 dtype 或输入下均有通过：{shapes}。",
    ),
    "boundaries-pass": (
        "Boundary values: the {total} cases that ran all pass.",
        "边界值：已运行的 {total} 个用例均通过。",
    ),
    "boundaries-fail": (
        "Boundary values: {failed} of {total} fail, at {names}.",
        "边界值：{total} 个中 {failed} 个失败：{names}。",
    ),
    "boundaries-none": ("No boundary value was checked.", "未检查任何边界值。"),
    "assumed-range": (
        "No input range is stated. Inputs lie in {ranges}, where the reference is defined; --input-range sets it.",
        "未给出输入范围。随机输入取自参考实现有定义的 {ranges}；可用 --input-range 指定。",
    ),
    "all-zero": (
        "In {count} case(s) both results are all zero, so the cosine is undefined; that is no failure.",
        "{count} 个用例的结果全为零，余弦相似度无定义；这不是失败。",
    ),
    "noted": ("In {count} case(s), {note}.", "{count} 个用例：{note}。"),
    "own-limits": ("The reason given for the limits: {reason}", "调整阈值的理由：{reason}"),
    "cpu-only": (
        "The operator ran on the CPU; nothing here is a result of an NPU.",
        "算子在 CPU 上运行；以上均不是 NPU 的结果。",
    ),
}
PHRASES = _NOT_RUN | _FAULTS | _NOTES | _WARNINGS | _CONCLUSIONS

english = Phrasebook(PHRASES, "en")


class CannotRun(Exception):
    """A case cannot be run, through no fault of the operator's. ``key`` names the phrase that says why."""

    def __init__(self, key: str, **fields: Any) -> None:
        super().__init__(key)
        self.key, self._phrases = key, [(key, fields)]

    def joined(self, others: Sequence["CannotRun"]) -> "CannotRun":
        self._phrases += [phrase for other in others for phrase in other._phrases]
        return self

    def explain(self, say: Phrasebook) -> str:
        return ". ".join(dict.fromkeys(say(key, **fields) for key, fields in self._phrases))
