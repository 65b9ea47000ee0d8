"""Each API's requests, responses and errors, translated to and from the engine's terms.

To add an API, write a function that reads its body into a `Request`, and a `Response` that formats
the reply (see `base`). List them as an `Api` in `apis.APIS`. The server and `batch` then offer it.
"""
