"""The pytest plugin.

`diverting` sends a target's calls to `recording`, which copies their `state` and times them by
`repeating`. `comparing` holds each against a baseline, and `results` ends the run.
"""
