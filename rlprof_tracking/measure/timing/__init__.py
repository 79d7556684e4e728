"""Timers: how long each phase and layer took, and how often it ran.

A timer is a patch that switches the thread's stopwatch to a section for the length of a call. When a window closes,
the meter takes a lap: what each section has gained since the last one.
"""
