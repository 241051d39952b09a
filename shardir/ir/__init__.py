"""The IR as users hold it."""
