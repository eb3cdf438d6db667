"""The operations that models are made of. Each has one signature, and implementations in torch, C and Triton."""
