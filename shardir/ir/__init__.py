"""The IR as users hold it: `Program`, in `program.py`. Its ops and types are in `dialects/`."""
