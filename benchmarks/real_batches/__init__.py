"""Fine-tuning batches as people have them: padded, with prompts that have no labels and repeat.

python -m benchmarks real_batches [--only chat preference group] [--seed N] [--rounds N]

    examples   the model and the three kinds of batch
    tuned      the peer that is tuned by hand for one architecture
    steps      `parallelize` and `distribute` on two processes, beside DDP and that peer
    trainers   `distribute_trainer` on one device, beside TRL's stock trainers
    arguments  the command line of both
"""
