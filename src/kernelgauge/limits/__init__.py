"""The speed of light: a reference's bytes and operations, against the device's measured peaks."""
