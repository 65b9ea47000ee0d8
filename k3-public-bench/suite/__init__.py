"""The public benchmark's experiments, and the pages that are written from their logs."""
