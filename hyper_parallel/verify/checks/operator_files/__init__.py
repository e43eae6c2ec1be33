"""Operator files: every case is checked on every rank, and then timed. The launcher imports no torch."""
