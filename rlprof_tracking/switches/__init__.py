"""`rlprof try`: measures what each of some switches gains, by flipping them between the iterations of one run.

`trial` runs the script, in a process of its own, and writes a `log`. `estimate` reads the gains from that.
"""
