"""One rank's side of each collective, over an interface that the runtime supplies."""
