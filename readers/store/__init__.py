"""The store format, which docs/store-format.md specifies. Reader processes import this package."""

FOLDER = "deltafin-pipe.noindex"  # Spotlight passes over a folder with that ending
INT8_FOLDER = "trunk-int8"
FORMAT = "deltafin-pipe-store"
VERSION = 1
