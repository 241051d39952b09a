"""What users call: `parallelize`, `Step` and `rank_meshes`, with the compile driver and the cache of programs."""
