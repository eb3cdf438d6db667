"""Answers a file of requests, resumably."""
