# As zero3, with the optimizer on the host. `offload: all` moves the weights there too.
engine: deepspeed
zero: 3
offload: optimizer
