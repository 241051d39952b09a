"""Sharding rules as data, and the layouts that follow from a rule on a mesh."""
