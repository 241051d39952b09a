"""Compiling a later program of a step, which must use the state that earlier programs have made, just as it lies."""
