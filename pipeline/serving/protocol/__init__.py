"""OpenAI's requests, responses and errors, translated to and from the engine's terms."""
