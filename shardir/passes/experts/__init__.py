"""Mixtures of experts: finding them in a trace, placing their weights, and sending tokens to them."""
