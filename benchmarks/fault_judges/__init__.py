"""Three ways to judge a file: this verifier, the usual allclose test, and PyTorch's rule validator."""
