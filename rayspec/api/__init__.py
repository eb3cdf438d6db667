"""OpenAI's request and response formats, shared by the server and batch files."""
