"""MLflow, W&B and TensorBoard behind one small protocol. Importing this loads none of them."""

from rlprof_tracking.records.update import RunInfo, Update
from rlprof_tracking.trackers.base import Tracker
from rlprof_tracking.trackers.mlflow import MlflowTracker
from rlprof_tracking.trackers.push import deliver as deliver
from rlprof_tracking.trackers.tensorboard import TensorBoardTracker
from rlprof_tracking.trackers.wandb import WandbTracker

__all__ = ["MlflowTracker", "RunInfo", "TensorBoardTracker", "Tracker", "Update", "WandbTracker"]
