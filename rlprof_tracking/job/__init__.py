"""The other members of a job: those that measure themselves, and hand their windows to the one that owns the run.

`member` says what a member reports. Each way in which reports travel is a transport with a file of its own: `threads`,
`children`, `ranks` and `ray_actors`. `whole` is the owner's side: it takes the reports, and adds them to the run.
Processes that cannot measure themselves are seen from outside, by `descendants` and `programs`.
"""
