"""The process that coordinates one replica's workers."""
