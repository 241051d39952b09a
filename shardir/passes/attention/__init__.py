"""Attention: finding the structure of its masks, and splitting it along the sequence."""
