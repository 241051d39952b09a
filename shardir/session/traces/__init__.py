"""Finding the trace that holds for a call, or making one."""
