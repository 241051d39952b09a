"""Pipeline parallelism. `stages` puts each op on a stage, and `pipeline` builds the loop over microbatches."""
