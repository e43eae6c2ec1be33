"""The files that a run really imported and read in the user's project, each with its digest as it was then."""

from .recording import Recording, recorded, recording
from .watch import WATCH

__all__ = ["WATCH", "Recording", "recorded", "recording"]
