"""The three layers of a fused kernel, on real ranks: computation alone, communication alone, and both."""
