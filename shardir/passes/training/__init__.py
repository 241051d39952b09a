"""Passes that trade compute or communication for memory: master weights with ZeRO, and recomputation."""
