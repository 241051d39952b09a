"""What stands behind a `shardir.Step`.

`steps.py` has what all steps share. `program_steps.py` runs one fixed program, and
`model_steps.py` runs those of a model, for `parallelize`.
"""
