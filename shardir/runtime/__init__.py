"""Running one compiled program: its graphs on this process's ranks, and its sharded state."""
