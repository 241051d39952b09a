"""Checks for users to run: a plan against eager PyTorch, and a sharding rule against its kernel.

`check` is the first. It runs a `trial`, a simulated step beside an eager one, whose tensors
`deviations` compares. If one differs, `probes` finds the first wrong value inside the step,
and `blame` the user's pass that caused it. `programs` has the forms that take a `Program`.

`each_pass` is `--check-each`. It has `program_runs` run a program after each pass, on `samples`.

`oracle` is the second, `check_rule`. It stands alone, and tests the built-in rules too.
"""
