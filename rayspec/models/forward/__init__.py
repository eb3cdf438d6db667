"""What a forward pass of any model needs: its inputs, its buffers and its caches."""
