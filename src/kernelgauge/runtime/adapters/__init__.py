"""Patches that offer a library's calls to the runtime, so that a model needs no edits."""
