"""The server of `rayspec serve`: uvicorn, the ASGI app and the engine's client, all in one process."""
