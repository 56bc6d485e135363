"""Measures a whole program, for `prove` and `hotspots`.

Within the program, `steps` finds each run of its model, `observer` times that and keeps its
outputs, and `profiling` splits its time by module. They leave a `log`. The commands read it by
`proof` and `ranking`, which import no torch.
"""
