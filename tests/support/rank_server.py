"""What the server that ranks fork from imports, so that no rank has to."""

import gc
from importlib import import_module

from tests.support.warm.server import load_for_workers

FAMILIES = ["qwen3", "mixtral", "deepseek_v2", "deepseek_v3"]
ENGINES = ["torch_engine", "deepspeed_engine"]

gc.disable()
load_for_workers()
for module in (
    "tests.support.training",
    *(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES),
    *(f"manyhead.trainers.engines.{engine}" for engine in ENGINES),
):
    import_module(module)
gc.freeze()  # as an agent does: DeepSpeed collects garbage whenever it starts
gc.enable()
