"""The judge's process: inputs, references, trials and verdicts."""
