"""The installed PyTorch's DTensor, as a host."""
