"""What a run leaves: its exit status, its summary and its files."""
