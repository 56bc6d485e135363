"""Times a call by making it again, without the test noticing."""
