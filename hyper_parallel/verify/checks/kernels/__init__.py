"""The three layers of a fused kernel, on real ranks: computation alone, communication alone, and both.

``basic`` and ``family`` each draw, judge and blame one kind of kernel. The modules beside them serve both.
"""

from .batches import check_batch, in_batches
from .options import Kernel, PrecisionOptions

__all__ = ["Kernel", "PrecisionOptions", "check_batch", "in_batches"]
