"""What the functions of one `Trainer.train` mean."""

from __future__ import annotations

from typing import Any

from rlprof_tracking.adapters.trainers import note_gpu, settings_of
from rlprof_tracking.adapters.transformers import trl
from rlprof_tracking.live.for_adapters import Hooks, Loop, Span, calling_frames, variables_of

_SETTINGS = (
    "seed", "learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "num_generations",
    "generation_batch_size", "max_completion_length", "num_iterations", "beta", "use_vllm",
)  # fmt: skip
_PHASES = {
    "get_batch_samples": Span("data_wait"),
    "_clip_grad_norm?": Span("update", counted=False),
    "optimizer.step": Span("update", updates=1),
    "evaluate": Span("eval"),
    "_save_checkpoint": Span("checkpoint"),
    "save_model": Span("checkpoint"),
    "log": Span("logging"),
}
_EVENTS = ("on_step_begin", "on_step_end", "on_substep_end", "on_epoch_begin", "on_epoch_end", "on_evaluate", "on_save")


def calling_trainer() -> Any:
    """Callbacks are told everything but the trainer."""
    from transformers import Trainer

    owners = (variables_of(frame).get("self") for frame in calling_frames())
    return next(owner for owner in owners if isinstance(owner, Trainer))


def start(hooks: Hooks, trainer: Any) -> None:
    """From within `train()`."""
    args = trainer.args
    handler = trainer.callback_handler
    is_online = trl.is_online(trainer)
    precision = "bfloat16" if args.bf16 else "float16" if args.fp16 else None
    loop = Loop(
        "trl" if is_online else "transformers",
        device=args.device,
        settings=settings_of(trainer, args, _SETTINGS, precision=precision),
        writers=lambda: [getattr(callback, "tb_writer", None) for callback in handler.callbacks],
        advice=trl.ADVICE if is_online else {},
        within_call="_inner_training_loop",
    )

    def after_step(control: Any, *_: object) -> None:
        hooks.add("updates", 1)
        if hooks.should_stop():
            control.should_training_stop = True

    with hooks.start(loop):
        hooks.before(handler, "on_train_end", hooks.end, "end the run")
        hooks.after(handler, "on_step_end", after_step, "count updates or stop training")
        hooks.add("updates", 0)
        hooks.progress(None, "updates", trainer.state.max_steps - trainer.state.global_step)
        # In TRL this holds generation and reward too, which have timers of their own.
        hooks.time(trainer, {"training_step": Span("update", counted=False)}, ends_on_error=True)
        hooks.time(trainer, _PHASES)
        for callback in handler.callbacks:
            _time_callback(hooks, callback)
        note_gpu(hooks, args.device)
        if not (is_online and trl.follow(hooks, trainer)):
            hooks.add("env_steps", 0)
            hooks.after(trainer, "training_step", lambda *_, **__: hooks.add("env_steps", 1), "count the batches")


def _time_callback(hooks: Hooks, callback: Any) -> None:
    """The user's own. Those of Transformers steer the loop, draw the progress bar and feed the trackers."""
    if not type(callback).__module__.startswith(("transformers.", "rlprof_tracking.")):
        span = Span("callbacks", type(callback).__name__)
        for event in _EVENTS:
            if getattr(getattr(callback, event, None), "__module__", None) != "transformers.trainer_callback":
                hooks.time(callback, {f"{event}?": span})
