"""Rules of one line. Each began as what ``hp-verify infer`` wrote, and was read and cut down to what is always true.

A string takes its tensors by position, and any other arguments that leave the dimensions as they are.
"""

from collections.abc import Callable
from typing import Any

from hyper_parallel.core.shard.ops.factors import factor_rule
from hyper_parallel.core.shard.ops.factors.short import described_by


def _along(dim: Any, keepdim: bool, outputs: int = 1) -> str:
    return f"... -> {', '.join(['...'] * outputs)}; {'resizes' if keepdim else 'drops'}({dim})"


def _spectrum(default: Any) -> Callable[..., str]:
    return lambda input, n=None, dim=default, norm=None, *, s=None: f"... -> ...; resizes({dim}); nonempty"


_RULES: dict[str, Any] = {
    # Along given dimensions
    "cummax cummin": lambda input, dim: f"... -> ..., ...; whole({dim})",
    "cumprod logcumsumexp": lambda input, dim, *, dtype=None: f"... -> ...; whole({dim})",
    "softmin": lambda input, dim=None, _stacklevel=3, dtype=None: f"... -> ...; whole({dim})",
    "fft_fftshift fft_ifftshift": lambda input, dim=None: f"... -> ...; whole({dim}); moves(0)",
    "cross": lambda input, other, dim=None: f"..., ... -> ...; whole({dim}); no_broadcast; linear(0); linear(1)",
    "rot90": lambda input, k=1, dims=(0, 1): f"... -> ...; resizes({dims}); moves(0)",
    "narrow_copy": lambda input, dim, start, length: f"... -> ...; resizes({dim}); moves(0)",
    "aminmax": lambda input, *, dim=None, keepdim=False: _along(dim, keepdim, 2),
    "kthvalue": lambda input, k, dim=-1, keepdim=False: _along(dim, keepdim, 2),
    "mode": lambda input, dim=-1, keepdim=False: _along(dim, keepdim, 2),
    "median nanmedian": lambda input, dim, keepdim=False: _along(dim, keepdim, 2),
    "var_mean std_mean": lambda input, dim=None, *, keepdim=False, **options: _along(dim, keepdim, 2),
    "nanmean": lambda input, dim=None, keepdim=False, *, dtype=None: _along(dim, keepdim),
    "nansum": lambda input, dim=None, keepdim=False, *, dtype=None: _along(dim, keepdim) + "; reduce(sum)",
    "count_nonzero": lambda input, dim=None: _along(dim, False) + "; reduce(sum)",
    "fft_fft fft_ifft fft_rfft fft_irfft": _spectrum(-1),
    "fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2": _spectrum((-2, -1)),
    "fft_fftn fft_ifftn fft_rfftn fft_irfftn": _spectrum(None),
    "index_copy": lambda input, dim, index, source: f"..., _, ... -> ...; resizes({dim}); no_broadcast; moves(0, 2)",
    "index_fill": lambda input, dim, index, value: f"..., _ -> ...; whole({dim})",
    "scatter_reduce": lambda input, dim, index, src, reduce, **options: (
        f"..., ..., ... -> ...; resizes({dim}); no_broadcast"
    ),
    "slice_scatter": lambda input, src, dim=0, *bounds, **named: (
        f"..., ... -> ...; resizes({dim}); no_broadcast; moves(0, 1)"
    ),
    # Along fixed dimensions
    "frexp": "... -> ..., ...",
    "flipud": "_ ... -> _ ...; moves(0)",
    "msort": "_ ... -> _ ...",
    "bucketize": "..., _ -> ...",
    "take": lambda input, index: f"{'_ ' * input.ndim}, ... -> ...; moves(0)",
    "cdist": "... a _, ... b _ -> ... a b",
    "addmv": "m, m k, k -> m; added(0); linear(0, 1); linear(0, 2); nonempty",
    "addr": "m n, m, n -> m n; linear(0, 1); linear(0, 2)",
    "vdot": "k, k ->; no_broadcast; linear(0); linear(1)",
    "bilinear": "... a, ... b, c a b, [c] -> ... c; added(3); no_broadcast; linear(0, 3); linear(1, 3); nonempty",
    # Batches of matrices
    "det linalg_det logdet": "... _ _ -> ...",
    "linalg_slogdet": "... _ _ -> ..., ...",
    "inverse linalg_inv linalg_cholesky linalg_matrix_power linalg_matrix_exp linalg_pinv": "... _ _ -> ... _ _",
    "linalg_svdvals linalg_eigvalsh": "... _ _ -> ... _",
    "linalg_eigh": "... _ _ -> ... _, ... _ _",
    "linalg_svd": "... _ _ -> ... _ _, ... _, ... _ _",
    "cholesky_solve": "... _ n, ... _ _ -> ... _ n; linear(0)",
    # Batches of images
    "avg_pool1d adaptive_avg_pool1d max_pool1d adaptive_max_pool1d": "... _ -> ... _; nonempty",
    "avg_pool2d adaptive_avg_pool2d max_pool2d adaptive_max_pool2d": "... _ _ -> ... _ _; nonempty",
    "avg_pool3d adaptive_avg_pool3d max_pool3d adaptive_max_pool3d": "... _ _ _ -> ... _ _ _; nonempty",
    "interpolate": lambda input, *settings, **options: "n c {0}-> n c {0}; nonempty".format("_ " * (input.ndim - 2)),
    "pixel_shuffle pixel_unshuffle": "... _ _ _ -> ... _ _ _; moves(0); nonempty",
    "channel_shuffle": "n _ ... -> n _ ...; moves(0); nonempty",
    "local_response_norm": "n _ ... -> n _ ...; nonempty",
    "group_norm": lambda input, num_groups, weight=None, bias=None, eps=1e-5: (
        "n {0}, [_], [_] -> n {0}; nonempty".format("_ " * (input.ndim - 1))
    ),
    "grid_sample": "n c _ _, n h w 2 -> n c h w; no_broadcast; linear(0); nonempty",
}

for _names, _rule in _RULES.items():
    factor_rule(_names)(described_by(_rule))
