"""The bridge to autograd: a compiled call as one node of the loop's graph."""
