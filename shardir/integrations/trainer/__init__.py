"""`distribute_trainer`: Hugging Face's trainers on a mesh.

On every rank the trainer runs as it would on one device, with the global batch (`one_device.py`), and its model is
distributed. Only saving and loading need methods of our own (`methods.py`).
"""
