"""The torch_npu back end: the vendor's fused kernels, for calls within the limits that it documents for the chip."""
