"""The GPU kit's `check`. It needs only the standard library, so that it can report any fault."""
