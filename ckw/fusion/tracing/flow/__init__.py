"""Loops and branches as a trace meets them.

`recorder` keeps the steps and what each array holds between them, and `placement` finishes those steps. `controller`
gives Python's statements to `branches` and `loops`, which follow the `paths` through them and make `joins` where those
meet.
"""
