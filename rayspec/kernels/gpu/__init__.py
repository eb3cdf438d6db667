"""The Triton back end. Importing any of its modules imports triton."""
