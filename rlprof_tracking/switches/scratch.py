"""Keeps a trial from leaving traces: trackers are turned off, and the saves that we know go to a scratch folder."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlprof_tracking.live.options import overrides
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Around, Original
from rlprof_tracking.switches.saves import Saves

#: The module, the function in it, and its parameter that says where to write.
_WRITERS = (
    ("torch.serialization", "save", "f"),
    ("torch.jit._serialization", "save", "f"),
    ("torch.utils.tensorboard.writer", "FileWriter.__init__", "log_dir"),
    ("tensorboardX.writer", "FileWriter.__init__", "logdir"),
    ("safetensors.torch", "save_file", "filename"),
    ("stable_baselines3.common.save_util", "save_to_zip_file", "save_path"),
    ("stable_baselines3.common.save_util", "save_to_pkl", "path"),
    ("stable_baselines3.common.vec_env.vec_normalize", "VecNormalize.save", "save_path"),
    ("stable_baselines3.common.logger", "configure", "folder"),
    ("stable_baselines3.common.monitor", "ResultsWriter.__init__", "filename"),
    ("stable_baselines3.common.callbacks", "EvalCallback.__init__", "log_path"),
    ("lightning.fabric.utilities.cloud_io", "_atomic_save", "filepath"),
    ("lightning_fabric.utilities.cloud_io", "_atomic_save", "filepath"),
    ("lightning.fabric.plugins.io.torch_io", "TorchCheckpointIO.remove_checkpoint", "path"),
    ("lightning_fabric.plugins.io.torch_io", "TorchCheckpointIO.remove_checkpoint", "path"),
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained", "save_directory"),
    ("transformers.trainer", "Trainer.save_model", "output_dir"),
    ("peft.peft_model", "PeftModel.save_pretrained", "save_directory"),
)


class Scratch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._saves = Saves(folder)
        self._patches = PatchSet(liftable=False)

    def install(self) -> None:
        """For the rest of this process's life."""
        self._turn_trackers_off()
        self._patch_all()
        # Patches end at a fork, and a child may save too.
        os.register_at_fork(after_in_child=self._patch_all)
        self._saves.install()

    def _turn_trackers_off(self) -> None:
        overrides.update(trackers=[], log_dir=self._folder / "runs", hotspots=False, verbose=0)
        overrides.update(alerts=None, alert_webhook=None, budget=None)
        os.environ.update(WANDB_MODE="disabled", MLFLOW_TRACKING_URI=self._mlflow_store())
        for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI"):
            os.environ.pop(name, None)

    def _mlflow_store(self, given: object = None) -> str:
        """MLflow has no way of being off."""
        return f"sqlite:///{self._folder / 'mlflow.db'}"

    def _patch_all(self) -> None:
        for row in _WRITERS:
            self._change_argument(*row, self._saves.to_write)
        self._change_argument("torch.serialization", "load", "f", self._saves.to_read)  # it may map the file natively
        self._change_argument("wandb.sdk.wandb_init", "init", "mode", lambda given: "disabled")
        stores = "mlflow.tracking._tracking_service.registry"
        self._change_argument(stores, "TrackingStoreRegistry.get_store", "store_uri", self._mlflow_store)
        database = "mlflow.store.tracking.sqlalchemy_store"
        artifacts = str(self._folder / "artifacts")
        self._change_argument(database, "SqlAlchemyStore.__init__", "default_artifact_root", lambda given: artifacts)

    def _change_argument(self, module: str, path: str, parameter: str, change: Callable[[Any], Any]) -> None:
        def add_patch(loaded: ModuleType) -> None:
            function = inspect.unwrap(functools.reduce(getattr, path.split("."), loaded))  # type: ignore[arg-type]
            self._patches.everywhere(function, _changing(inspect.signature(function), parameter, change))

        self._patches.on_import(module, add_patch)


def _changing(signature: inspect.Signature, parameter: str, change: Callable[[Any], Any]) -> Around:
    def around(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.arguments[parameter] = change(call.arguments[parameter])
        return original(*call.args, **call.kwargs)

    return around
