"""The words that findings share, whatever the kernel."""

NEEDS_HISTORY = "the case passed when it ran alone, so the fault depends on earlier calls, or on timing"

_BY_BLAME = {
    "computation": "the computation is wrong, even with no other rank",
    "communication": "the communication is wrong",
    "fusion": "computation and communication are each right alone, but not together",
    None: "the result is wrong, and it cannot be told which part is at fault",
}
_BY_SYMPTOM = {
    "crash": "a rank crashes",
    "hang": "ranks hang",
    "input-modified": "the kernel changes its input",
    "nondeterministic": "the same inputs give other bits",
    "overwritten": "the kernel returns a buffer that it goes on to reuse",
    "gradient": "a gradient is wrong",
    "replicas": "replicas of the result differ",
}
#: By a fault's aspect or kind, or by the case that shows it.
FIXES = {
    "accumulation": "accumulate the whole local product in fp32, and round once",
    "strides": "honour the strides, or call .contiguous(); or declare CONTIGUOUS = True",
    "sub-groups": "pass the group to every call, and take rank and size from it; or declare SUBGROUPS = False",
    "neighbour-sub-groups": "take the peers from the group itself, and cache nothing by a group's size alone",
    "late-ranks": "wait for each block before reading it, and for every reader before reusing a buffer",
    "very-late-rank": "wait for the data itself, and not for a length of time",
    "repeated-calls": "keep nothing between calls that depends on an input's values or shape",
    "backward-twice": "leave what forward saved unchanged, as retain_graph needs; or raise on a second backward",
    "refusal": "if the kernel is not meant for this call, declare DTYPES, MULTIPLE_OF, SHAPES or WORLD_SIZES",
    "nondeterministic": "fix the order of the sums; a kernel that adds atomically declares DETERMINISTIC = False",
    "overwritten": "return a new tensor from each call",
    "input-modified": "work on a copy",
}


def title(kind: str, aspect: str, blame: str | None) -> str:
    return _BY_SYMPTOM.get(aspect) or _BY_SYMPTOM.get(kind) or _BY_BLAME[blame]
