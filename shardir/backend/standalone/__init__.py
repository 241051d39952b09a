"""One rank's step as a graph that needs no shardir: ATen ops and functional collectives.

`graph.py` traces the code that the back end makes for a rank, on tensors without data. In it,
`links.py` stands for the network, and `plain_ops.py` for the kernels that only shardir has, with the
formulas in `attention.py` and `updates.py`. `cleaning.py` removes what tracing has left over.
"""
