"""What runs inside a worker process: torch, but no Ray and no pydantic."""
