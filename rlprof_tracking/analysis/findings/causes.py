"""Known causes of slow code, as the sampler sees them. To add one, add a row."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from rlprof_tracking.records.trails import CHECKING, COLLECTING, COMPILING_AGAIN, Trail


class Cause(NamedTuple):
    """The patterns are searched for, and all must be found."""

    id: str
    what: str  #: completes "... takes 30 % of the run"
    fix: str
    calls: str = ""  #: in the line's function and the library functions inside it, joined by spaces
    source: str = ""
    phase: str = ""
    waiting: bool = False  #: only time in which the thread was blocked counts
    least_pct: float = 15.0


#: The first row that fits a trail has it.
CAUSES = (
    Cause(
        "anomaly_mode",
        "Recording a stack for each operation, in torch's anomaly mode,",
        "Remove torch.autograd.set_detect_anomaly(True) or detect_anomaly. It slows the backward pass too.",
        calls=r"\b(traceback|torch)\.(format|extract)_stack",
        phase="update|inference|other",
        least_pct=5,
    ),
    Cause(
        "garbage_collection",
        "Garbage collection by gc.collect()",
        "Remove gc.collect(), or call it once in many updates.",
        calls=r"\bgc\.collect",
        least_pct=10,
    ),
    Cause(
        "garbage_collection",
        "Python's own garbage collection",
        "Call gc.freeze() after setting up, and keep transitions in arrays, not in many small objects.",
        calls=COLLECTING,
        least_pct=10,
    ),
    Cause(
        "distribution_checks",
        "Checking the arguments and samples of torch's distributions",
        "Call torch.distributions.Distribution.set_default_validate_args(False) before training. A policy that has "
        "diverged to NaN is then noticed later.",
        calls=CHECKING,
        least_pct=4,
    ),
    Cause(
        "recompiling",
        "Compiling the same call again and again",
        "Give it the same shapes, types and static arguments each time, by padding or cutting batches, and call "
        "jit or torch.compile once, outside the loop. JAX_LOG_COMPILES=1 or TORCH_LOGS=recompiles says what changed.",
        calls=COMPILING_AGAIN,
    ),
    Cause(
        "jax_not_jitted",
        "JAX code that runs one operation at a time",
        "Put the whole step or update into one function under jax.jit.",
        calls=r" (jax\.(?!compile|\S*(Array|device_get|block_until))|jnp\.|(optax|flax)\.)",
        least_pct=30,
    ),
    Cause(
        "copied_info",
        "Copying each step's info with deepcopy",
        "Keep info small: return large objects only when an episode ends, or read them with get_attr or env_method.",
        calls=r"\bcopy\.deepcopy",
        source=r"(?i)info",
        phase="env_step|buffer_add",
    ),
    Cause(
        "deep_copies",
        "Copying with deepcopy",
        "Copy only what changes, with an array's own copy(), or build the object anew.",
        calls=r"\bcopy\.deepcopy",
    ),
    Cause(
        "tracker_calls",
        "Calling the tracker for each metric",
        "Collect the metrics and log them in one call, as with mlflow.log_metrics(..., synchronous=False), and less "
        "often.",
        calls=r" (mlflow\.\S*log_metric\b|\S*\.add_scalar\b|(wandb|comet_ml|neptune|aim)\.)",
        least_pct=10,
    ),
    Cause(
        "rendering",
        "Rendering",
        "Make the training env with render_mode=None, and record videos from a separate env now and then.",
        calls=r"(?i)^_?render|\b(pygame|pyglet|OpenGL|glfw)\.|\.(render|imshow)",
        phase="^(?!eval)",
    ),
    Cause(
        "tensor_from_lists",
        "Building tensors from lists",
        "Stack the list with np.stack and pass that to torch.from_numpy, or keep the data in preallocated arrays. "
        "torch.tensor reads a list of arrays one number at a time.",
        calls=r" torch\.(tensor|as_tensor|\w*Tensor)$",
        source=r"\[|\(\s*$|\(\w*(s|_list|batch\S*)\b",
    ),
    Cause(
        "pandas_in_loop",
        "Working with pandas at each step",
        "Turn the DataFrame into NumPy arrays once, with to_numpy(), and index those at each step.",
        calls=r" pandas\.",
    ),
    Cause(
        "socket_wait",
        "Waiting on a socket",
        "Run more envs at once so that their waits overlap, ask for more in each request, and set TCP_NODELAY.",
        calls=r"(?i) (\S*socket|(ssl|zmq|grpc|urllib3?|requests|httpx?)\.|recv(from|_into)?$)",
        waiting=True,
    ),
    Cause(
        "sleeping",
        "Sleeping",
        "Remove the sleep, or wait for the event itself. If it must stay, run more envs at once.",
        calls=r"\bsleep$",
        waiting=True,
    ),
)


@functools.lru_cache(maxsize=4096)
def cause_of(trail: Trail) -> Cause | None:
    texts = (" ".join((trail.function, *trail.calls)), trail.source, trail.phase)
    for cause in CAUSES:
        if trail.waiting >= cause.waiting and all(map(re.search, (cause.calls, cause.source, cause.phase), texts)):
            return cause
    return None
