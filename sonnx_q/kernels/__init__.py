"""The way into the native steps."""
