"""The passes `propagate` and `insert-reshards`, and the analyses and choices behind them.

`propagate` turns hints into layouts (`hints`), and gives one to every other tensor (`inference`,
which runs `sweeps`). `insert-reshards` then makes each operand fit its op. Both ask `assignments`
and `cheapest` how to run one op. `spreading` then moves reshards between ops. The other files
know one feature each, such as ZeRO or experts.
"""
