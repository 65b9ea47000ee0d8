"""The Python API, and the processes behind it: starting them, requests, and statistics."""
