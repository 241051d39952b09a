"""Running a call op by op, when it cannot be traced."""
