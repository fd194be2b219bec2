"""`offload serve`: the OpenAI and Ollama HTTP APIs over one loaded model."""
