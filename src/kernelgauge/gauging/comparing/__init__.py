"""Whether a call does what it did in the baseline, and how its time has changed."""
