"""Types and rules shared by every kind and role. This package performs no I/O."""
