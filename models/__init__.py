"""Models written in the framework. Each runs with one command: `python -m models.<name>`."""
