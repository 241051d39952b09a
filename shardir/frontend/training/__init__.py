"""The parts of a training program that no trace gives: `@startup`, and the optimizer's update."""
