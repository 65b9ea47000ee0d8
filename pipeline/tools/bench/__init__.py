"""Benchmarks: arms of jobs, run in turn in cold processes, logged as JSON Lines and summarised."""
