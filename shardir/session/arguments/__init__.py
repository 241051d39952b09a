"""Letting a compiled call take, and change, the Python objects among its arguments.

`objects.py` turns an object such as a KV cache into data that a program can take. `containers.py`
carries what the model does to lists and dicts back to the caller's.
"""
