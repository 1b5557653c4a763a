"""Whether the parallel degrees fit the devices, the batch and the model."""

from collections.abc import Iterator

from manyhead.conf.schema import Config


def layout_problems(cfg: Config) -> Iterator[str]:
    """`cfg.model.config` may be partial or empty: the checks run again once the model's config is complete.

    `cluster.devices` is known. `train.micro_batch` may be None, and the batch may not divide.
    """
    layout = cfg.parallelism
    if layout.replicas > 1 and layout.zero == 0:
        yield "parallelism.replicas needs sharding: without it every rank is a replica. Use parallelism=fsdp."
    if cfg.data_parallel_size % layout.replicas:
        yield f"parallelism.replicas={layout.replicas} does not divide the {cfg.data_parallel_size} data-parallel ranks."
    if layout.engine == "torch" and layout.offload == "optimizer":
        yield "The torch engine offloads weights and optimizer together. Set parallelism.offload=all."


def default_micro_batch(cfg: Config) -> int:
    """For a global batch that divides over the data-parallel ranks."""
    return cfg.train.global_batch // cfg.data_parallel_size
