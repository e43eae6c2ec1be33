"""Matrix products."""

from functools import partial

from .spec import Sample, tensor
from .torch_calls import SCALAR, specs

_exact = partial(specs, "matmul", exact=True)
_MK, _KN, _NK, _K, _N = map(tensor, ("m k", "k n", "n k", "k", "n"))
_BMK, _BKN = tensor("b m k"), tensor("b k n")

SPECS = [
    *_exact("mm", Sample(_MK, _KN)),
    *_exact("bmm", Sample(_BMK, _BKN)),
    *_exact(
        "matmul",
        Sample(_MK, _KN),
        Sample(_BMK, _KN),
        Sample(_BMK, _BKN),
        Sample(_MK, _BKN),
        Sample(tensor("1 m k"), _BKN),
        Sample(tensor("a 1 m k"), _BKN),
        Sample(_K, _K),
        Sample(_MK, _K),
        Sample(_K, _BKN),
    ),
    *_exact("__rmatmul__", Sample(_KN, _MK)),
    *_exact("dot", Sample(_K, _K)),
    *_exact("mv", Sample(_MK, _K)),
    *_exact("outer", Sample(_K, _N)),
    *_exact(
        "addmm",
        Sample(_N, _MK, _KN),
        Sample(tensor("m n"), _MK, _KN, beta=2, alpha=-3),
        Sample(tensor("m 1"), _MK, _KN),
        Sample(SCALAR, _MK, _KN),
    ),
    *_exact("baddbmm", Sample(tensor("b 1 n"), _BMK, _BKN, beta=2)),
    *_exact(
        "linear", Sample(_MK, _NK, _N), Sample(_MK, _NK), Sample(_BMK, _NK, _N), Sample(_K, _NK, _N), Sample(_MK, _K)
    ),
    *_exact(
        "einsum",
        Sample("mk,kn->mn", _MK, _KN),
        Sample("bmk,bkn->nbm", _BMK, _BKN),
        Sample("...k,kn", _BMK, _KN),
        Sample("mk,k->", _MK, tensor("1")),
        Sample("kk,k->k", tensor("k k"), _K),
        Sample("mk->k", _MK),
        Sample("k,mk,m", _K, _MK, tensor("m")),
    ),
]
