"""A trace's steps: `recorder` adds them to its `regions`, and `placement` finishes them."""
