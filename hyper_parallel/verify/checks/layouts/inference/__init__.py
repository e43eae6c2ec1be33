"""Writes a short rule from a golden: gather calls, try shardings on each, and find strings and guards that fit all."""
