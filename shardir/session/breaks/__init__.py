"""Graph breaks: a module that cannot be traced runs as Python, and those that it calls as programs.

Each such submodule is a *part*. A part that cannot be traced either breaks in the same way.

Start at `breaks.py`, which knows one model's parts, and sends their calls to them through
`routes.py`. `source.py` traces a part, with the options that apply to it. `budget.py` keeps a
`memory_limit` across the parts and the Python between them, from the counts of `state_bytes.py`,
`held_by_python.py` and `paused_calls.py`. `second_order.py` serves `create_graph=True`, and
`outline.py` the report. The part itself is `own_loop/part_forward.py`, and `session/siblings.py` lets
repeated ones share a compile. A part's library may take a prologue out of it: see `libraries.py`.
"""
