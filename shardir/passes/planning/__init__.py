"""Choosing the layouts of the parameters, which is what a plan is. The pass is in `plan.py`.

There are three sources of a plan: the user's dict (`given`), Megatron's pattern (`megatron`), and a
search. In the search, `choosing` goes through ZeRO stages and microbatch counts. For each, `search`
has `solver` solve the `problem` that `problem_builder` reads off the program, and compiles the
solutions as `trials`.
"""
