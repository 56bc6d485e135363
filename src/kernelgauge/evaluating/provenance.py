"""Finds a solution's provenance, in the candidate's process."""

from kernelgauge.building import paths
from kernelgauge.evaluating.autotuning import ConfigLog
from kernelgauge.evaluating.user_modules import ImportLog
from kernelgauge.formats.provenance import MOST_ENTRIES, Provenance


class ProvenanceWatch:
    """Made before the solution is loaded."""

    def __init__(self) -> None:
        self._imports, self._configs = ImportLog(), ConfigLog()

    def open_workload(self) -> None:
        """The calls that follow belong to another workload. What was imported stays in use."""
        self._configs.clear()

    def forget(self) -> None:
        """Another solution follows."""
        self._imports.files.clear()
        self._imports.began_s = None
        self._configs.clear()

    def current(self) -> Provenance | None:
        """Sent with every reply. None if there is nothing to say."""
        imports, configs = tuple(self._imports.files.values()), self._configs.used()
        if not (imports or configs or paths.built):
            return None
        return Provenance(
            imports=imports[:MOST_ENTRIES],
            has_more_imports=len(imports) > MOST_ENTRIES,
            configs=configs[:MOST_ENTRIES],  # `apply` never runs those that are left out
            builds=tuple(paths.built.values()),
        )
