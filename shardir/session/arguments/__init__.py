"""The arguments of a call: objects taken apart into tensors, and the changes made to them."""
