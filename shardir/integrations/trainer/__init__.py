"""What `distribute_trainer` does to put a Hugging Face trainer on a mesh.

On every rank the trainer runs as it would on one device, with the global batch, and only its models
are distributed. So its losses, metrics and sampling need no code here. `distribute_trainer` puts
the mixin `DistributedTrainer` in front of the trainer's own class; start there, in `methods`.

    takeover            sets a trainer up, and puts the mixin in
    methods             the mixin: which of the trainer's methods are overridden, and why
    models              distributes the reference, reward and teacher models
    one_device          makes accelerate and the training arguments describe a single process
    steps               the meetings of the ranks in a step, which keep their generators alike
    checkpoints         the part of the mixin that saves and resumes
    checkpoint_folders  tells a whole `checkpoint-N` folder from one that a kill cut short
    optimizer_file      `optimizer.pt`, for a trainer that resumes without shardir
    preemption          saves and stops on SIGTERM, on all ranks at the same step

Supporting a new trainer
------------------------
A subclass of `transformers.Trainer` mostly needs nothing, and no file here has a branch on a
trainer's class. Add it to `make_trainer` in `tests/trainers.py` and to the cases of
`tests/test_trainers.py`, which compare its logs and weights with the stock trainer's, simulated
and on two processes. If that fails, the cause says where the change goes:

    it keeps a model that is not found among its attributes   `models._models_of`
    an argument is derived from the number of processes       `OneDevice._batch_sizes`
    a new entry point runs outside `train` and `evaluate`     `_on_one_device`, in `methods`
    it writes files of its own on every rank                  an override in `checkpoints`
    its forward pass has a kernel that cannot be traced       `interop/private/trl_tracing.py`
    an option shards the model too, or reads whole weights    a refusal in `distribute_trainer`

Prefer a public method or a callback. List any private method that you override or call in
`methods.OVERRIDDEN`, so that a release that drops it is refused and does not bypass it in silence.

A trainer of another library gets a package beside this one. It has the same four jobs: call
`distribute` on each model, give every rank the same global batch and the same generators, turn off
the library's own data parallelism, and have all ranks take part in each save and load.
"""
