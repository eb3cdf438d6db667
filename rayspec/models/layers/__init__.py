"""The layers that all families share. Each holds one rank's weights, and does nothing but call kernels."""
