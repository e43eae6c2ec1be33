"""An operator and its spec, with no layout rule. Have one written: hp-verify infer examples/no_rule_yet.py"""

import torch

from hyper_parallel import distributed_operator
from hyper_parallel.verify import OpSpec


@distributed_operator("gated_mix")
def gated_mix(x, weight):
    return torch.softmax(x, -1) @ weight


SPEC = OpSpec(
    "gated_mix",
    golden=lambda x, weight: (x.exp() / x.exp().sum(-1, keepdim=True)) @ weight,
    samples=[[(4, 6), (6, 8)], [(2, 3, 6), (6, 8)]],
    call=gated_mix,
)
