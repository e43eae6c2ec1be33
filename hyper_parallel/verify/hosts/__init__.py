"""The layer under test, and the verifier's only way to it, to devices and to symmetric memory."""
