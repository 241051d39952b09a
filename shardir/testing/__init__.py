"""Checks for users to run: a plan against eager PyTorch, and a sharding rule against its kernel."""
