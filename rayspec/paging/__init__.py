"""Who holds which KV blocks. Pure Python."""
