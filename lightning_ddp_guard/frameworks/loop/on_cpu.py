"""The arguments with which Fabric, Accelerate and transformers run on the CPU ranks of a check, and log nowhere."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from wrapt import register_post_import_hook

STEPS_BETWEEN_EVALUATIONS = 4


class World(Protocol):
    """Hears of the devices and nodes that the script asks for."""

    def declare(self, devices: object, nodes: object) -> None: ...
    def fit_strategy(self, asked: object, devices: object, nodes: object) -> object | None: ...


def _change_keywords(owner: type, change: Callable[[dict[str, object]], None]) -> None:
    initialise: Callable[..., None] = owner.__init__  # type: ignore[misc]

    @functools.wraps(initialise)
    def changed(*args: object, **kwargs: object) -> None:
        change(kwargs)
        initialise(*args, **kwargs)

    owner.__init__ = changed  # type: ignore[misc]


def _fabric(module: ModuleType, ranks: int, accelerator: str, world: World) -> None:
    package = module.__name__.rpartition(".")[0]

    def change(given: dict[str, object]) -> None:
        asked, size = given.get("strategy"), (given.get("devices"), given.get("num_nodes", 1))
        world.declare(*size)
        options = dict(getattr(asked, "_ddp_kwargs", {}))
        options |= {"find_unused_parameters": True} if str(asked).endswith("unused_parameters_true") else {}
        ddp = __import__(f"{package}.strategies", fromlist=["DDPStrategy"]).DDPStrategy
        strategy = world.fit_strategy(asked, *size) or ddp(**options)
        given.update(accelerator=accelerator, devices=ranks, num_nodes=1, strategy=strategy, plugins=None)
        given["precision"] = given.get("precision") if str(given.get("precision")).startswith("64") else "32-true"

    _change_keywords(module.Fabric, change)


def _accelerate(module: ModuleType, accelerator: str) -> None:
    def change(given: dict[str, object]) -> None:
        given.update(cpu=accelerator == "cpu", mixed_precision="no", log_with=None)
        for name in ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "dynamo_backend", "dynamo_plugin"):
            given.pop(name, None)

    _change_keywords(module.Accelerator, change)


def _transformers(module: ModuleType, accelerator: str) -> None:
    finish: Callable[..., None] = module.TrainingArguments.__post_init__
    off = dict.fromkeys(("fp16", "bf16", "fp16_full_eval", "bf16_full_eval", "push_to_hub", "torch_compile"), False)
    off |= dict.fromkeys(("use_liger_kernel", "dataloader_pin_memory"), False)

    @functools.wraps(finish)
    def changed(arguments: object) -> None:
        given = vars(arguments)
        given.update(off, use_cpu=accelerator == "cpu", report_to=[], tf32=None, deepspeed=None, ddp_backend=None)
        given["fsdp"] = getattr(type(arguments), "fsdp", None)
        for kind in ("eval", "save"):
            if given.get(f"{kind}_strategy") == "steps":
                given[f"{kind}_steps"] = STEPS_BETWEEN_EVALUATIONS
        finish(arguments)

    module.TrainingArguments.__post_init__ = changed


def when_imported(ranks: int, accelerator: str, world: World) -> None:
    if accelerator == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"
    for name in ("lightning.fabric.fabric", "lightning_fabric.fabric"):
        register_post_import_hook(lambda module: _fabric(module, ranks, accelerator, world), name)
    register_post_import_hook(lambda module: _accelerate(module, accelerator), "accelerate.accelerator")
    register_post_import_hook(lambda module: _transformers(module, accelerator), "transformers.training_args")
