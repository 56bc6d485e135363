"""What pytest loads on every run."""
