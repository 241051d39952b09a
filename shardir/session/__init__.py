"""Running a model's Python as compiled programs. Start at `session.py`."""
