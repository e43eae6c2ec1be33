"""What rms_norm-test-cases.md leaves out: how a row becomes inputs, and the operator. Its reference is used as it is.

hp-verify precision examples/rms_norm-test-cases.md --adapter examples/rms_norm_adapter.py
"""

import torch


def make_inputs(row, dtype):
    _, _, shape, *rest = row
    options = rest[0] if rest else {}
    hidden = torch.randn(shape) * options.get("scale", 1.0)
    gain = torch.rand(shape[-1]) + 0.5
    return hidden.to(dtype), gain.to(dtype), options.get("eps", 1e-6)


def call(hidden, gain, eps):
    """A CPU stand-in. On a card: ``return torch.ops.npu.rms_norm(hidden, gain, eps)``."""
    if eps < 0:
        raise ValueError("eps must not be negative")
    wide = hidden.float()
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps) * gain.float()).to(hidden.dtype)
