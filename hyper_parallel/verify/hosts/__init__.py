"""The layer under test, and the verifier's only way to it and to devices."""

from .host import Claims, Held, Host, Rank, Rule
from .native import NativeHost

__all__ = ["Claims", "Held", "Host", "NativeHost", "Rank", "Rule"]
