"""What fits in memory, what the machine and its drives can do, and the speed to expect."""
