"""Each feature through each interface that has it, on a small and a large input, beside its peer.

python -m benchmarks features [--only NAME ...] [--sizes small large] [--cpu-time]

    catalog   the features, each with its options and its peer
    training  the contenders of a feature that changes how a step trains
    low_bit   those of quantized weights, 8-bit optimizers and fp8
    others    those of evaluation, generation and checkpoints
    trainers  the contenders under `distribute_trainer`

A cell is our median time over the peer's, from interleaved rounds. The trainers' peer is always the
stock trainer under DDP, since it has no other kind of parallelism on the CPU.
"""
