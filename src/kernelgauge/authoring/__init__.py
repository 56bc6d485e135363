"""What a kernel's author works with: source files and folders, stubs, and the machine's state."""
