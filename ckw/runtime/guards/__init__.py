"""What a Python function reads as it is traced, and the proof that a later call would read the same."""
