"""Inputs that each answer one question, and the bound that rounding alone can reach."""
