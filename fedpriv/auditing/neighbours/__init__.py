"""The neighbour test: runs an experiment on two inputs that differ in one unit, and compares them.

The accountant prices the mechanism. This test looks at all that lies around it, from the files on.
"""

__all__: list[str] = []
