"""The project's commands, for any system. Run them as `python -m tasks NAME`."""
