"""What users call: signatures, their documentation and the checks of their arguments."""
