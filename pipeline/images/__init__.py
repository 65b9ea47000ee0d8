"""Images as people have them, turned into the pixels that a vision tower takes.

`files` and `pixels` import Pillow, so import them only once an image has come.
"""

from deltafin_pipe.util.errors import InputError


class ImageError(InputError):
    """Its message has no subject, as in "has no pixels". The caller adds the image's name."""
