"""The options of a compile, and the description of the hardware."""
