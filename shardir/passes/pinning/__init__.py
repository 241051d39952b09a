"""Compiling a program that shares state with earlier ones, and must use that state as it lies.

A step gets a later program for evaluation, say, or for a new shape. `pin-plan` tells the planner
what was decided, and `pin-state` gives each state its exact layout once ZeRO has had its turn.
"""
