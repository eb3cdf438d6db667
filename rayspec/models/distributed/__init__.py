"""The exchanges between tensor-parallel ranks."""
