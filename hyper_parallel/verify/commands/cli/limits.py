"""``hp-verify limits``."""

import re
from typing import Annotated

import typer

from ...results.errors import UsageError
from .options import option
from .outputs import Outputs, with_outputs
from .running import load, verify


@with_outputs
def limits(
    operator: Annotated[str, typer.Argument(metavar="OPERATOR", help="A fused operator, such as all_gather_matmul.")],
    chip: Annotated[list[str], option("--chip", "A2|A3|950", "Or a device's name, as Ascend910B3. Repeatable.")],
    num_cards: Annotated[int, option("--num-cards", "N", "The size of the group.")],
    sizes: Annotated[
        str, option("--sizes", "m=M,k=K,n=N", "On one rank, x1 is (m, k) and x2 has n columns. MoE: experts, top_k.")
    ],
    dtype: Annotated[str, option("--dtype", "D", "Such as fp16, bf16, int8, e4m3 or fp4.")] = "bf16",
    weight_dtype: Annotated[str | None, option("--weight-dtype", "D", "A quantised weight's, if it differs.")] = None,
    output_dtype: Annotated[str | None, option("--output-dtype", "D", "A quantised form's result.")] = None,
    scales: Annotated[str | None, option("--scales", "tensor|token|mx|block", "A quantised form's scales.")] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Also the fused call that backward makes.")] = False,
    seed: Annotated[int, option("--seed", "N", "Only recorded in the report: nothing here is random.")] = 0,
    *,
    outputs: Outputs,
) -> None:
    """Check one call against an Ascend chip's documented limits. It needs no card."""
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*", word) for word in sizes.split(",")]
    named = {pair[1].lower(): int(pair[2]) for pair in pairs if pair}
    if len(named) != len(pairs):
        raise UsageError(f"--sizes must give each size once, as m=128,k=512,n=256; not {sizes!r}")
    formats = {"dtype": dtype, "weight_dtype": weight_dtype, "output_dtype": output_dtype, "scales": scales}
    case = {"chips": chip, "num_cards": num_cards, "sizes": named, "backward": backward, "seed": seed, **formats}
    verify(lambda **run: load("check_limits")(operator, **case), outputs, [])
