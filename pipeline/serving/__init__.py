"""The HTTP server, and batches. `protocol`, `served` and `job` know no HTTP, so both use them."""
