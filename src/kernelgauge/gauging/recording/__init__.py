"""Makes each diverted call for the test, and keeps a record of it."""
