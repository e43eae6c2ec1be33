"""Known findings: the failures that a code base has accepted for now."""
