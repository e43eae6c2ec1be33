"""Users' files: their text and syntax, their digests, git, what a run read, and atomic writes."""
