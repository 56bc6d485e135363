"""Turns a call of any module or function into a definition, and recognises such calls again.

`capture` runs the call on a copy of its `objects` whose tensors have no memory, and `recording`
notes each function of torch that it calls. `printing` makes the reference of those, which `replay`
holds against the original. A `binding` says which calls a definition stands for: its
`guards` check the arguments, and its `outside_guards` the code and the globals in the `code_log`.
"""
