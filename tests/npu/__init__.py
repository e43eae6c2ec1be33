"""torch_npu with no card: the wheel's real schemas and shape functions, and CPU kernels behind them."""
