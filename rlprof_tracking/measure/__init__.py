"""The instruments that measure one process, and the meter that gathers what they say into windows.

Nothing here names an RL framework. What the instruments need to know of one, its adapter registers in `libraries`.
"""
