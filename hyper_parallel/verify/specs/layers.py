"""The layers of a transformer: normalisation, embedding, attention and losses."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import Sample, tensor
from .torch_calls import X3, X, specs

_layer = partial(specs, "layer")


def _layer_norm(x: Tensor, count: int, weight: Tensor | None = None, bias: Tensor | None = None, **more: Any) -> Tensor:
    return F.layer_norm(x, x.shape[-count:], weight, bias, **more)


def _rms_norm(x: Tensor, count: int, weight: Tensor | None = None, **more: Any) -> Tensor:
    return F.rms_norm(x, x.shape[-count:], weight, **more)


_SOFTMAX = Sample(X, -1), Sample(X, 0), Sample(X, dim=1), Sample(X3, -2), Sample(X3, 2, dtype=torch.float32)
_NORMS = Sample(X, 1), Sample(X, 1, tensor("b")), Sample(X3, 2, tensor("b c"))

_TABLE, _TOKENS = tensor("v d"), tensor("a b", "index", below="v")

_SCORES, _CLASSES = tensor("n c"), tensor("n", "index", below="c")
_CLASS_LOSSES = (
    Sample(_SCORES, _CLASSES),
    Sample(_SCORES, _CLASSES, reduction="sum"),
    Sample(_SCORES, _CLASSES, reduction="none"),
    Sample(_SCORES, _CLASSES, ignore_index=1),
    Sample(tensor("n c s"), tensor("n s", "index", below="c"), ignore_index=0),
    Sample(tensor("c"), tensor("", "index", below="c")),
)


def _with_class_weights(loss: Any) -> Any:
    """Class weights take no gradient, so they cannot be one of the inputs."""

    def call(scores: Tensor, target: Tensor, weighted: bool = False, **options: Any) -> Tensor:
        weight = torch.arange(1, scores.shape[1] + 1, dtype=scores.dtype) if weighted else None
        return loss(scores, target, **{"weight": weight} if weighted else {}, **options)

    return call


_Q, _K, _V = tensor("h l e"), tensor("h s e"), tensor("h s w")

SPECS = [
    *_layer("softmax log_softmax", *_SOFTMAX, Sample(X3, 2)),
    *_layer("glu", Sample(tensor("a 12")), Sample(tensor("4 b"), 0)),
    *_layer("layer_norm", *_NORMS, Sample(X3, 1, tensor("c"), tensor("c")), call=_layer_norm),
    *_layer("rms_norm", *_NORMS, call=_rms_norm),
    *_layer(
        "embedding",
        Sample(tensor("a", "index", below="v"), _TABLE),
        Sample(_TOKENS, _TABLE),
        Sample(_TOKENS, _TABLE, padding_idx=-1),
        Sample(_TOKENS, _TABLE, padding_idx=0),
        Sample(_TOKENS, _TABLE, max_norm=1.0),
        Sample(_TOKENS, _TABLE, scale_grad_by_freq=True),
    ),
    *_layer(
        "cross_entropy",
        *_CLASS_LOSSES,
        Sample(_SCORES, _CLASSES, weighted=True, ignore_index=0, label_smoothing=0.25),
        Sample(_SCORES, tensor("n c", "positive")),
        call=_with_class_weights(F.cross_entropy),
    ),
    *_layer("nll_loss", *_CLASS_LOSSES, Sample(_SCORES, _CLASSES, weighted=True), call=_with_class_weights(F.nll_loss)),
    *_layer(
        "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy_with_logits",
        *(Sample(X, X, reduction=each) for each in ("mean", "sum", "none")),
    ),
    *_layer(
        "scaled_dot_product_attention",
        Sample(_Q, _K, _V),
        Sample(tensor("b h l e"), tensor("b h s e"), tensor("b h s e"), is_causal=True),
        Sample(_Q, _K, _V, tensor("l s"), scale=0.5),
        Sample(_Q, _K, _V, tensor("h 1 s", "bool")),
        Sample(tensor("12 l e"), tensor("6 s e"), tensor("6 s w"), enable_gqa=True),
        Sample(_Q, tensor("1 s e"), tensor("1 s w"), is_causal=True, enable_gqa=True),
        Sample(tensor("g*h l e"), _K, _V, enable_gqa=True),
    ),
]
