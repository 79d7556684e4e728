"""A run's life: from its start, through its windows, to its end.

A window's way to a tracker: the `monitor` closes it, `life_cycle` hands it to the `publisher`, and that takes it to
the `sinks`. Adapters see only `hooks`.
"""
