"""OpenAI's HTTP API, with its key, its limits and its metrics."""
