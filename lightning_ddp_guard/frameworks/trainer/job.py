"""A Trainer as a `Job`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import _pytree

from lightning_ddp_guard.core.job import Limits, Part, Phase, SavedState, Scheduled, TrainerFacts
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.frameworks import layout
from lightning_ddp_guard.frameworks.trainer import legacy, topology
from lightning_ddp_guard.frameworks.trainer.logs import TrainerLogs, evaluation_loop
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, classes, namespace_of
from lightning_ddp_guard.frameworks.trainer.wording import TRAINER_WORDS
from lightning_ddp_guard.taps import meshes, source, stack
from lightning_ddp_guard.taps.patches import private

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

_FIT_SETTINGS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "accumulate_grad_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm"),
    *("val_check_interval", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
)
_PHASES: dict[str, Phase] = {
    "sanity_check": "sanity check",
    "validate": "validation",
    "test": "test",
    "predict": "prediction",
}


class TrainerJob:
    words = TRAINER_WORDS
    has_trainer = True

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module, self._strategy = trainer, trainer.lightning_module, trainer.strategy
        self._legacy = legacy.applies(trainer)
        self.stage: str = private(trainer, "state.fn.value")
        self.topology = topology.of_ranks(trainer)
        self.device: torch.device = trainer.strategy.root_device
        self.model: torch.nn.Module = trainer.lightning_module
        self.resumed: SavedState | None = None
        self.logs = TrainerLogs(trainer)
        self._started_at = stack.calling_line()
        self._shard_groups: Sequence[FSDPParamGroup] = ()

    def read_the_model(self) -> None:
        """Once it is configured, and perhaps sharded."""
        if self.topology.world_size > 1:
            self.topology, self._shard_groups = topology.of_model(self._trainer), meshes.shard_groups(self.model)
            self.words = layout.words_for(self.topology, self.words, self.model, topology.mesh_of(self._trainer))

    @property
    def phase(self) -> Phase:
        return _PHASES.get(getattr(self._trainer.state.stage, "value", ""), "training")

    @property
    def epoch(self) -> int:
        return int(self._trainer.current_epoch)

    @property
    def step(self) -> int:
        return int(self._trainer.global_step)

    @property
    def limits(self) -> Limits:
        trainer = self._trainer
        epochs, steps = trainer.max_epochs, trainer.max_steps
        return Limits(
            trainer.num_training_batches,
            trainer.accumulate_grad_batches,
            None if epochs == -1 else epochs,
            None if steps < 0 else steps,
        )

    @property
    def is_last_batch(self) -> bool:
        return self._trainer.is_last_batch

    def ends_an_epoch(self, index: int) -> bool:
        return self._trainer.is_last_batch or index + 1 >= self._trainer.num_training_batches

    @property
    def terminating(self) -> bool:
        return bool(getattr(self._trainer, "received_sigterm", False))

    @property
    def automatic_optimization(self) -> bool:
        return self._module.automatic_optimization

    @property
    def ddp(self) -> DistributedDataParallel | None:
        model = self._strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    @property
    def wrappers(self) -> Sequence[DistributedDataParallel]:
        return [model] if isinstance(model := self._strategy.model, DistributedDataParallel) else []

    @property
    def syncs_gradients(self) -> bool:
        if isinstance(model := self._strategy.model, DistributedDataParallel) and model.require_backward_grad_sync:
            return True
        return meshes.reduces_gradients(self._shard_groups)

    def backward_before(self, optimizer: Optimizer) -> None:
        return None

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._trainer.optimizers

    @property
    def schedulers(self) -> Sequence[Scheduled]:
        return [
            Scheduled(c.scheduler, c.interval == "step", c.frequency, c.reduce_on_plateau)
            for c in self._trainer.lr_scheduler_configs
        ]

    @property
    def scaler(self) -> GradScaler | None:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    @property
    def uses_local_sgd(self) -> bool:
        kinds = {type(part) for part in (getattr(self._trainer.strategy, "_ddp_comm_state", None), *self.optimizers)}
        return any(cls.__name__.startswith("PostLocalSGD") for kind in kinds for cls in kind.__mro__)

    @property
    def helpers(self) -> Sequence[object]:
        return list(private(self._trainer, "callbacks"))

    @property
    def trainer(self) -> TrainerFacts:
        trainer, limit = self._trainer, self._trainer.limit_train_batches
        layer_sync = type(getattr(trainer.strategy, "_layer_sync", None)).__name__
        return TrainerFacts(
            logs=self.logs,
            devices=trainer.num_devices,
            nodes=trainer.num_nodes,
            overfits=bool(private(trainer, "overfit_batches")),
            fast_dev_run=bool(private(trainer, "fast_dev_run")),
            limits_training_batches=isinstance(limit, int) or limit != 1.0,
            validates_at_epoch_end=private(trainer, "val_check_interval") == 1.0,
            converts_batchnorm=layer_sync in ("TorchSyncBatchNorm", "NativeSyncBatchNorm")
            and topology.mesh_of(trainer) is None,  # that strategy takes the flag, and converts nothing
            data_shards=topology.data_shards(trainer),
            stops=bool(trainer.should_stop) and getattr(trainer.fit_loop, "_can_stop_early", True),
            returns_predictions=self.stage == "predict"
            and trainer.predict_loop.return_predictions
            and not any(isinstance(helper, classes("callbacks.BasePredictionWriter")) for helper in self.helpers),
            resumes_at_batch=private(trainer, "fit_loop.epoch_loop.batch_progress.current.ready"),
        )

    def training_loaders(self) -> Sequence[object]:
        if self._legacy:
            return legacy.training_loaders(self._trainer)
        return _flattened(private(self._trainer, "fit_loop._combined_loader"))

    def training_iterators(self) -> Sequence[object]:
        if self._legacy:
            return legacy.training_iterators(self._trainer)
        combined = getattr(self._trainer.fit_loop, "_combined_loader", None)
        return getattr(getattr(combined, "_iterator", None), "iterators", ())

    def split_by_loader(self, batch: object) -> Sequence[object]:
        if self._legacy:
            return legacy.split_by_loader(self._trainer, batch)
        spec = getattr(private(self._trainer, "fit_loop._combined_loader"), "_spec", None)
        return [batch] if spec is None else _split(batch, spec)

    def evaluation_loaders(self) -> Sequence[object]:
        loop = evaluation_loop(self._trainer)
        return list(private(loop, "dataloaders")) if self._legacy else _flattened(private(loop, "_combined_loader"))

    def evaluation_batch_limits(self) -> Sequence[float]:
        loop = evaluation_loop(self._trainer)
        return list(loop._get_max_batches() if hasattr(loop, "_get_max_batches") else private(loop, "max_batches"))

    def hyperparameters(self) -> object:
        return self._module.hparams

    def loop_settings(self) -> Mapping[str, object]:
        names = (*(_FIT_SETTINGS if self.stage == "fit" else ()), "precision")
        return {name: getattr(self._trainer, name, None) for name in names}

    def library_versions(self) -> Mapping[str, str]:
        namespace = namespace_of(self._trainer)
        return {namespace.__name__: str(namespace.__version__)}

    def line_of(self, part: Part) -> Line | None:
        """The hook that the user wrote for it. Loaders that were passed in have the call that passed them."""
        if part == "wrap":  # the Trainer's own doing
            return None
        evaluation = self.stage if self.stage in ("test", "predict") else "val"
        hook = {
            "step": "training_step" if self.stage == "fit" else f"{self.stage.replace('validate', 'validation')}_step",
            "optimizers": "configure_optimizers",
            "training loaders": "train_dataloader",
            "evaluation loaders": f"{evaluation}_dataloader",
        }.get(part)
        owners = (getattr(self._trainer, "datamodule", None), self._module) if hook else ()
        return next(filter(None, (source.definition(owner, str(hook)) for owner in owners)), self._started_at)


def _flattened(loaders: object) -> list[object]:
    if loaders is None:
        return []
    return list(loaders.flattened) if hasattr(loaders, "flattened") else _pytree.tree_leaves(loaders)


def _split(batch: object, spec: _pytree.TreeSpec) -> list[object]:
    if spec.type is None:
        return [batch]
    children = spec.children() if hasattr(spec, "children") else spec.children_specs
    parts = batch.values() if isinstance(batch, dict) else cast(Iterable[object], batch)
    return [leaf for part, child in zip(parts, children) for leaf in _split(part, child)]
