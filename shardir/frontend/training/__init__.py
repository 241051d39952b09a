"""The functions of a training program: `@startup`, and `@step` with its optimizer update."""
