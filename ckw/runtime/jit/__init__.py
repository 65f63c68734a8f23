"""From a Python function, or existing source, to the kernel that serves a call."""
