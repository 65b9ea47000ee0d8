"""The OpenAI-compatible server. `protocol`, `served` and `job` know no HTTP: batches share them."""
