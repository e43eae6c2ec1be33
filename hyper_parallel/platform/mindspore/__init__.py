"""MindSpore's tensors, groups and fused primitives. Only this package imports MindSpore."""

from importlib.util import find_spec

if find_spec("mindspore") is None:
    raise ModuleNotFoundError(
        "MindSpore is not installed: pip install 'hyper-parallel-verify[mindspore]'", name="mindspore"
    )
