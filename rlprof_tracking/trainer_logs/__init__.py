"""Another trainer's own timers as windows, for runs that were never profiled.

A reader in `stores/` gives what the trainer logged. The trainer's file in `tables/` says what its keys mean.
`steps.window_of` makes one step a window, and `run.read_log` does that for a whole log.
"""
