"""The checking mode: inside a user's own program, each distributed operator call is judged against one device."""

from .session import CheckFailure, checking

__all__ = ["CheckFailure", "checking"]
