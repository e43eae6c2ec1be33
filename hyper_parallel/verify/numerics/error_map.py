"""A small picture of where a tensor is wrong, for a report."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d

_ROWS, _COLUMNS = 24, 40
_MAX_ELEMENTS = 1 << 24


def error_map(actual: Tensor, golden: Tensor, wrong: Tensor) -> dict[str, Any] | None:
    """Each cell is a digit for the worst element in it: 0 right, 1 to 8 by halvings of the error, 9 not finite.

    Columns are the last dimension, and rows are all the others.
    """
    if not 0 < actual.numel() <= _MAX_ELEMENTS:
        return None
    errors = (actual.detach().cpu().double() - golden.detach().cpu().double()).abs().where(wrong.cpu(), 0)
    largest = float(errors.nan_to_num(0, 0).max())
    levels = (8 + (errors / (largest or 1)).log2()).ceil().clamp(1, 8).where(errors.isfinite(), 9) * wrong.cpu()
    flat = torch.atleast_2d(levels).flatten(0, -2)
    cells = adaptive_max_pool2d(flat[None], (min(len(flat), _ROWS), min(flat.shape[1], _COLUMNS)))[0].int().tolist()
    rows = ["".join(map(str, row)) for row in cells]
    return {"shape": list(actual.shape), "cells": rows, "wrong": int(wrong.sum()), "largest": largest}
