"""The speed of light for one workload on one device, as a result stores it."""

from kernelgauge.formats.base import Model


class Limit(Model):
    implausible: bool = False
    """The measured time is below what the memory allows. Such a result is never applied."""
