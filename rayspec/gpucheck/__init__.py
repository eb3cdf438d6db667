"""`python -m rayspec.gpucheck`: checks and times the Triton back end. It needs no Ray, pydantic or download."""
