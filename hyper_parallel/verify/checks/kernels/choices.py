"""A derived case is a few choices from an operator's domain, and its name lists them: ``k=11008,x2.layout=padded``."""

from collections.abc import Mapping
from typing import Any

#: What is left out is as usual. A flag is True.
Choices = Mapping[str, Any]

#: As ``--case``, it selects every derived case.
DERIVED = "derived"
BACKWARD, REPEATED, GRADIENT = "backward", "repeated", "gradient"
#: So many calls of one shape, all of whose results must outlive the others.
CALLS = "calls"
LAYOUT, DTYPE = ".layout", ".dtype"
#: With experts: how many a rank has, and how many of them a token chooses.
USUAL = {"experts": 3, "top_k": 2}


def name_of(choices: Choices) -> str:
    keys = sorted(choices, key=lambda key: key != BACKWARD)
    return ",".join(key if choices[key] is True else f"{key}={choices[key]}" for key in keys)


def read_choices(name: str) -> Choices:
    pairs = (each.partition("=") for each in name.split(","))
    return {key: (int(value) if value.isdecimal() else value) if sign else True for key, sign, value in pairs}


def without(choices: Choices, *keys: str) -> Choices:
    return {key: value for key, value in choices.items() if key not in keys}


def by_operand(choices: Choices, aspect: str) -> dict[str, Any]:
    return {key.removesuffix(aspect): value for key, value in choices.items() if key.endswith(aspect)}
