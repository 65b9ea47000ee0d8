"""The HTTP server and the batch runner. Both use `protocol`, `served` and `job`."""
