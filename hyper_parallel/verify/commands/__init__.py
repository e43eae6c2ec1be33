"""The functions behind the commands. Each returns the result model, and raises ``UsageError`` for bad input."""
