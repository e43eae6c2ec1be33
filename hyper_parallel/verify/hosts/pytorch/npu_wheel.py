"""Loads torch_npu's DTensor rules for its two fused matmuls from the wheel, where there is no CANN to import it with.

The schemas, shape functions, rules and handler are the wheel's own text. Only the kernels are stand-ins.
Standalone scripts carry a copy of these functions.
"""

import ast
import math
import pathlib
import re
import sys
from typing import Any

import torch
import torch.distributed as dist

OPERATORS = ("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base")
SHAPE_FUNCTIONS = "op_plugin/meta/_meta_registrations.py"


def wheel_folder() -> pathlib.Path | None:
    """On the path, or in the environment's vendor folder, where its autoload cannot stop torch from importing."""
    folders = [pathlib.Path(entry, "torch_npu") for entry in (*sys.path, f"{sys.prefix}/vendor")]
    return next((folder for folder in folders if (folder / "__init__.py").is_file()), None)


def schemas(folder: pathlib.Path) -> dict[str, str]:
    """Of torch_npu's own operators, by name."""
    text = (folder / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text("utf-8")
    custom = re.split(r"\n\w+:", text.partition("\ncustom:")[2])[0]
    return {schema.partition("(")[0]: schema.strip() for schema in re.findall(r" func: (.*)", custom)}


def load_rules(folder: pathlib.Path) -> None:
    for name, kernel in zip(OPERATORS, (_all_gather_mm, _mm_reduce_scatter)):
        if not hasattr(torch.ops.npu, name):  # it is there if torch_npu itself could be imported
            undecorated = {"m": None, "impl": lambda *_: lambda function: function}
            shapes = _run(folder / SHAPE_FUNCTIONS, (name,), undecorated)
            torch.library.define(f"npu::{name}", schemas(folder)[name].removeprefix(name))
            torch.library.impl(f"npu::{name}", "Meta", shapes[f"{name}_meta"])
        if not getattr(torch.ops.npu, name).default.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU):
            torch.library.impl(f"npu::{name}", "CPU", kernel)
    helpers = _run(folder / "distributed/tensor/_common.py", ("get_",), {})
    rules = _run(folder / "distributed/tensor/_matrix_ops.py", (*OPERATORS, "npu_comm_mm"), helpers)
    for name in OPERATORS:
        handlers = rules["DTensor"]._op_dispatcher._custom_op_handlers
        handlers[getattr(torch.ops.npu, name).default] = rules["npu_comm_mm_fusion_handler"]


def _run(path: pathlib.Path, words: tuple[str, ...], names: dict[str, Any]) -> dict[str, Any]:
    """Run a file's imports from other packages, and those of its functions whose names hold one of the words."""
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [
        node
        for node in tree.body
        if (isinstance(node, ast.FunctionDef) and any(word in node.name for word in words))
        or (isinstance(node, ast.ImportFrom) and re.match(r"typing|torch\.distributed", node.module or ""))
    ]
    scope = {**names, "torch": torch, "math": math, "npu": torch.ops.npu, "pytree": torch.utils._pytree}
    exec(compile(tree, str(path), "exec"), scope)
    return scope


def _all_gather_mm(x1: Any, x2: Any, hcom: Any, size: int, *, gather_output: bool = True, **rest: Any) -> Any:
    whole = x1.new_empty(size * x1.shape[0], x1.shape[1])
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # standalone scripts get this code
    gather(whole, x1.contiguous(), dist.distributed_c10d._resolve_process_group(hcom))
    return whole @ x2, whole if gather_output else x1.new_empty(0)


def _mm_reduce_scatter(x1: Any, x2: Any, hcom: Any, size: int, **rest: Any) -> Any:
    own = x1.new_empty(x1.shape[0] // size, x2.shape[1])
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    scatter(own, x1 @ x2, group=dist.distributed_c10d._resolve_process_group(hcom))
    return own


def fused_call(name: str) -> Any:
    def call(x1: Any, x2: Any, group: Any, **options: Any) -> Any:
        group = x1.device_mesh.get_group(group) if isinstance(group, str) else group
        return getattr(torch.ops.npu, name)(x1, x2, group.group_name, group.size(), **options)

    return call
