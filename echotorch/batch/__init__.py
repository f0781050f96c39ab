"""Processing whole data sets, on one machine or a Ray cluster.

The main process lists the inputs, owns the result database and dispatches chunks of tasks. Each worker holds
the model and takes one chunk at a time. Its decoder processes, which may crash, read ahead while its threads
fit batches.
"""
