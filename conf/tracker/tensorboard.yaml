# Event files in the run's tensorboard/ folder.
kind: tensorboard
