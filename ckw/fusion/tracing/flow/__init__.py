"""The function's own loops and branches.

`controller` gives Python's statements to `branches` and `loops`, which follow the `paths` through them, and make
`joins` where those meet.
"""
