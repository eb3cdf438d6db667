"""Decides where the models run and how large their caches are. It is pure: it needs no Ray and starts nothing."""
