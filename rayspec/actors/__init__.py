"""The processes of an engine. Each has a folder, and imports only from the processes that it calls."""
