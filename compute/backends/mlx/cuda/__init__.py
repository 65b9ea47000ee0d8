"""What only an NVIDIA card needs: bytes must cross a bus, and MLX has no delta rule for it."""
