"""The ctypes binding of libhalay, and the collectives over it. It imports no framework."""
