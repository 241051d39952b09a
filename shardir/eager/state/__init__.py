"""The sharded state that lives between steps, and the tensors through which users reach it."""
