"""The layer under test, and the verifier's only way to it and to devices."""

from .host import Held, Host, Rank, Rule
from .native import NativeHost

__all__ = ["Held", "Host", "NativeHost", "Rank", "Rule"]
