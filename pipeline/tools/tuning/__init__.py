"""Finding the reader count and read size that suit each drive, and remembering them."""
