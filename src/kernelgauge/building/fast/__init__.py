"""The fast build path: nvcc sees only device code, and g++ sees torch precompiled."""
