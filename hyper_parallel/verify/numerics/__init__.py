"""Inputs that each answer one question, the bound that rounding alone can reach, and the reading of an error."""
