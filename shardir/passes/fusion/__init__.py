"""The `fuse` pass, which gives one rank's program fewer and cheaper kernels.

Its rewrite patterns are in `algebra`, `loss`, `norms` and `products`, and are written with
`matchers`. `updates` joins the optimizer's updates. `constants` finds the ops that need to run only
once.
"""
