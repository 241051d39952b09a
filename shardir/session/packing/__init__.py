"""Choosing for each batch between a program's dense form and its packed one.

`forms` makes the choice, and compiles the packed form when a batch first needs it. `host_batch`
gets the values that the row plan reads, and `savings` keeps count for the report.
"""
