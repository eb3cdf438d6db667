"""The release of rayspec."""

__version__ = "0.1.0"
