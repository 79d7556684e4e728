"""verl under `rlprof run`. Its loop runs in a Ray actor, so each process of the job is told to look out for it."""

from __future__ import annotations

import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rlprof_tracking.adapters.verl.loop import TRACKING, follow_tracking
from rlprof_tracking.live.for_adapters import Adapter, Launch, Library, Original, register

_HOOK = "worker_process_setup_hook"
_IMPORTS_VERL = re.compile(rb"^\s*(import|from) verl\b", re.MULTILINE)


def _attach(launch: Launch, module: ModuleType) -> None:
    log_dir = Path(launch.options.get("log_dir") or "rlprof_runs").expanduser().absolute()
    options = {**launch.options, "log_dir": log_dir}
    if module.__name__ == TRACKING:
        follow_tracking(module, options, launch)
        return

    def init(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        with launch.guard("attach to the Ray job"):
            if _is_verl_job():
                launch.hand_over()
                if obstacle := _obstacle(*args, **kwargs):
                    launch.warn(f"verl is not profiled, since {obstacle}; rlprof report can read its log afterwards")
                else:
                    kwargs["runtime_env"] = _with_hook(kwargs.get("runtime_env") or {}, options)
        return original(*args, **kwargs)

    launch.patches.everywhere(module.init, init)


def _is_verl_job() -> bool:
    """A script may import verl only in its actors."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return "verl" in sys.modules or (script.is_file() and bool(_IMPORTS_VERL.search(script.read_bytes())))


def _obstacle(address: str | None = None, job_config: object = None, **_: object) -> str:
    """Why adding a hook could keep the job from starting, if it could."""
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    if _HOOK in submitted:
        return f"the job was submitted with a {_HOOK} of its own"
    if "://" in (address or os.environ.get("RAY_ADDRESS", "")).removeprefix("http://"):
        return "Ray Client takes no setup hook"
    return "ray.init was given a job_config" if job_config else ""


def _with_hook(runtime_env: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    hook = _setup_hook(pickle.dumps(options), runtime_env.get(_HOOK))
    # Ray adds a variable of its own to the dict that it is given.
    return {**runtime_env, "env_vars": dict(runtime_env.get("env_vars") or {}), _HOOK: hook}


def _setup_hook(pickled_options: bytes, users_hook: Callable[[], object] | str | None) -> Callable[[], None]:
    """Ray runs it as each process of the job starts, and ends the process if it raises.

    It is sent by value and names nothing of ours, since a node may lack this package.
    """

    def look_out_for_verl() -> None:
        import pkgutil
        import sys

        def give_up(error: Exception) -> None:
            print(f"rlprof: verl is not profiled on this node ({error!r}); is rlprof_tracking on it?", file=sys.stderr)

        def follow(module: ModuleType) -> None:
            try:
                from rlprof_tracking.adapters.verl.loop import follow_tracking

                follow_tracking(module, pickle.loads(pickled_options), None)
            except Exception as error:
                give_up(error)

        try:
            import wrapt

            wrapt.register_post_import_hook(follow, TRACKING)
        except Exception as error:
            give_up(error)
        if users_hook is not None:
            hook = pkgutil.resolve_name(users_hook) if isinstance(users_hook, str) else users_hook
            hook()

    return look_out_for_verl


register(Adapter(Library(packages=("verl",)), ("ray", TRACKING), _attach))
