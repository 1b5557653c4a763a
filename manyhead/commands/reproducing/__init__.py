"""The parts of `reproduce`. `inputs` and `weights` are those that know about training."""
