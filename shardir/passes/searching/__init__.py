"""What the searches share: those of `plan`, of `fit-memory`, and for a mesh.

A search gives a decision, which is plain data, and its caller then acts on that data alone. So it
makes no difference whether a decision is new, has come from rank 0, or was on disk. Start at
`decisions.py`. `questions.py` makes the key that a decision is found by, and `effort.py` has a
running search's time limit and progress.
"""
