"""A mock cloud, in memory. Like a real one, it will not delete what is still in use."""

import threading
from dataclasses import dataclass


class QuotaExceeded(Exception):
    pass


@dataclass(frozen=True)
class Resource:
    id: str
    kind: str
    parents: tuple[str, ...]


class Cloud:
    def __init__(self) -> None:
        self.resources: dict[str, Resource] = {}
        self.exhausted_kinds: set[str] = set()
        self._deleted_keys: set[str] = set()
        self._lock = threading.Lock()

    def create(self, key: str, kind: str, *parents: str) -> str:
        """One resource for each idempotency key, and none for a key that was deleted."""
        with self._lock:
            if key in self._deleted_keys:
                raise RuntimeError("That key has been deleted.")
            if key not in self.resources:
                if kind in self.exhausted_kinds:
                    raise QuotaExceeded(f"no quota left for a {kind}")
                self.resources[key] = Resource(f"{kind}-{key}", kind, parents)
            return self.resources[key].id

    def delete(self, key: str) -> None:
        with self._lock:
            resource = self.resources.get(key)
            if resource and any(resource.id in other.parents for other in self.resources.values()):
                raise RuntimeError("That resource is still in use.")
            self.resources.pop(key, None)
            self._deleted_keys.add(key)
