"""Choosing for each batch between a program's dense form and its packed one.

`forms` makes the choice, and `packed` compiles that form when a batch first needs it. `savings`
says when that pays, and keeps count for the report. `deferral` decides whether a call may leave out
its logits.
"""
