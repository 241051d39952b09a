"""Reads and writes the text form of a program. Start at `parser.py` or `printer.py`."""
