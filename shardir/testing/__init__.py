"""Checks for users to run: a plan against eager PyTorch, and a sharding rule against its kernel.

`check` is the first. It runs a `trial`, a simulated step beside an eager one, whose tensors
`deviations` compares. If one differs, `probes` finds the first wrong value inside the step.

`oracle` is the second, `check_rule`. It stands alone, and tests the built-in rules too.
"""
