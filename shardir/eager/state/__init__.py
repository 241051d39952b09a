"""The sharded state that lives between steps, and the tensors through which users reach it.

Start with `live_state.py`, which brings the state up to date before each step. It looks at the
model through `live_model.py` and at each optimizer through `live_optimizer.py`, unless
`snapshot.py` shows that nothing has changed. `loading.py` serves an optimizer's `load_state_dict`.

`bindings.py` records which storage stands for each variable, and `write_log.py` lets the ranks
check that they have made the same writes.
"""
