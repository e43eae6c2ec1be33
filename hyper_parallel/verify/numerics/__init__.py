"""What every check shares: input values, the comparison with a golden, and the diagnosis of an error."""
