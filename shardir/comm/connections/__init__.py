"""All that connects this process to the others. `links.py` owns it, and is the place to start.

Beside the groups that carry tensors, three channels keep working when those are stuck or aborted:
`control.py` carries the ranks' statuses, `alarm.py` reaches a rank that waits for its GPU, and
`roll_call.py` asks a missing rank where it is. The last two listen in threads, from `polling.py`.
"""
