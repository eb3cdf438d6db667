"""Decides what runs next. Pure Python: no torch, no Ray and no clock."""
