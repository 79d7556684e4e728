"""A run's life: from its start, through its windows, to its end.

A step's way to a tracker: a timer books its time on the thread's stopwatch (`measure.timing`). The `monitor` has the
meter take a lap of that and close a window, to which `job` adds what other threads and processes have reported.
`live_run` hands the window to the `publisher`, and that takes it to the `sinks`.

`live_run.LiveRun` is a run while this process measures it, and `run.Run` is what has been stored of one. A `launch`
finds what to measure in a script that knows nothing of us: a framework's training, through `hooks`, or else the
script's own loop, as a `script_run` or, in a job's child, a `member_run`.
"""
