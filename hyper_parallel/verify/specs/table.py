"""The operators whose rules are one line: along dimensions, on batches of matrices, and on batches of images."""

from functools import partial

from .spec import Sample, tensor
from .torch_calls import TIES, X3, X, specs

_along, _matrices, _images = (partial(specs, family) for family in ("indexing", "matrix", "image"))
_SQUARES, _SIGNAL, _IMAGE, _VOLUME = tensor("n 2 2"), tensor("n c 4"), tensor("n c 4 2"), tensor("n c 2 2 2")
_WITH_NAN = tensor("a b", "non-finite")

SPECS = [
    *_along("cummax cummin cumprod logcumsumexp softmin", Sample(X, 0)),
    *_along("fft_fftshift fft_ifftshift", Sample(X, dim=1)),
    *_along("cross", Sample(tensor("a 3"), tensor("a 3"), 1)),
    *_along("rot90", Sample(X3, 1, (0, 2)), exact=True),
    *_along("narrow_copy", Sample(X, 1, 0, 1), exact=True, differentiable=False),
    *_along("aminmax median nanmedian mode var_mean std_mean", Sample(X, dim=1), Sample(X, dim=0, keepdim=True)),
    *_along("kthvalue", Sample(X, 1, 0)),
    *_along("nanmean nansum", Sample(X, 1), Sample(_WITH_NAN, 0, True)),
    *_along("count_nonzero", Sample(TIES, 1)),
    *_along("fft_fft fft_ifft fft_rfft fft_irfft", Sample(tensor("a 4"))),
    *_along("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2", Sample(tensor("a 2 3"))),
    *_along("fft_fftn fft_ifftn fft_rfftn fft_irfftn", Sample(tensor("2 a 3"), dim=(0, 2))),
    *_along("index_copy", Sample(X, 1, tensor("1", "index", below="b"), tensor("a 1")), exact=True),
    *_along("index_fill", Sample(X, 0, tensor("j", "index", below="a"), 6.0), exact=True),
    *_along("scatter_reduce", Sample(X, 1, tensor("a j", "index", below="b"), tensor("a j"), "amax")),
    *_along("slice_scatter", Sample(X, tensor("a 1"), 1, 0, 1), exact=True),
    *_along("frexp flipud msort", Sample(X)),
    *_along("bucketize", Sample(X, tensor("3"))),
    *_along("take", Sample(tensor("2 3"), tensor("a b", "index", below=6)), exact=True),
    *_matrices("cdist", Sample(tensor("m 2"), tensor("n 2"))),
    *_matrices("addmv", Sample(tensor("m"), tensor("m k"), tensor("k"), beta=2)),
    *_matrices("addr", Sample(X, tensor("a"), tensor("b"), beta=2)),
    *_matrices("vdot", Sample(tensor("k"), tensor("k"))),
    *_matrices("bilinear", Sample(tensor("n a"), tensor("n 2"), tensor("c a 2"), tensor("c"))),
    *_matrices("det linalg_det logdet linalg_slogdet inverse linalg_inv linalg_pinv", Sample(_SQUARES)),
    *_matrices("linalg_matrix_exp linalg_svdvals linalg_svd linalg_eigvalsh linalg_eigh", Sample(_SQUARES)),
    *_matrices("linalg_cholesky", Sample(tensor("n 1 1", "positive"))),
    *_matrices("linalg_matrix_power", Sample(_SQUARES, 3)),
    *_matrices("cholesky_solve", Sample(tensor("n 2 k"), _SQUARES)),
    *_images("avg_pool1d adaptive_avg_pool1d max_pool1d adaptive_max_pool1d", Sample(_SIGNAL, 2)),
    *_images("avg_pool2d adaptive_avg_pool2d max_pool2d adaptive_max_pool2d", Sample(_IMAGE, 2)),
    *_images("avg_pool3d adaptive_avg_pool3d max_pool3d adaptive_max_pool3d", Sample(_VOLUME, 2)),
    *_images("interpolate", Sample(_SIGNAL, 3), Sample(_IMAGE, scale_factor=1.5, mode="bilinear")),
    *_images("pixel_shuffle pixel_unshuffle channel_shuffle local_response_norm", Sample(tensor("n 4 2 2"), 2)),
    *_images("group_norm", Sample(tensor("n 4 3"), 2, tensor("4"), tensor("4"))),
    *_images("grid_sample", Sample(_IMAGE, tensor("n h 1 2"), align_corners=False)),
]
