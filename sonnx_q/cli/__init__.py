"""The `sonnx-q` command. Its flags and JSON are public, and its modules are not."""
