"""The ranks and their links: process groups, shared memory, the simulator, and keeping ranks in step."""
