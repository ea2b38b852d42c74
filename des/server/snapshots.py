"""Reference-counted copies of the model, for algorithms that need a job's model after sending."""

from des.tape.tape import MODEL_SLOT, Slot, Tape


class Snapshot:
    """A copy of one version of the model, shared by the jobs and workers that reference it."""

    __slots__ = ("slot", "version", "reference_count")

    def __init__(self, slot: Slot, version: int) -> None:
        self.slot = slot
        self.version = version
        self.reference_count = 0


class SnapshotStore:
    """Creates and frees snapshots, and maps each continuous worker to the one that it uses."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._latest: Snapshot | None = None
        self._worker_snapshots: dict[int, Snapshot] = {}

    def __contains__(self, worker: int) -> bool:
        return worker in self._worker_snapshots

    def has_worker_snapshots(self) -> bool:
        return bool(self._worker_snapshots)

    def acquire_current(self, version: int) -> Snapshot:
        """Return a new reference to a snapshot of the current model, which is at `version`."""
        snapshot = self._latest
        if snapshot is None or snapshot.version != version or not snapshot.reference_count:
            slot = self._tape.record_linear(self._tape.allocate_slot(), MODEL_SLOT)
            self._tape.record_buffer_copy(slot, MODEL_SLOT)
            snapshot = self._latest = Snapshot(slot, version)
        snapshot.reference_count += 1
        return snapshot

    def acquire_worker_snapshot(self, worker: int) -> Snapshot:
        """Return a new reference to the snapshot that `worker` uses."""
        snapshot = self._worker_snapshots[worker]
        snapshot.reference_count += 1
        return snapshot

    def release(self, snapshot: Snapshot | None) -> None:
        """Drop one reference to `snapshot`, and free its slot if that was the last."""
        if snapshot:
            snapshot.reference_count -= 1
            if not snapshot.reference_count:
                self._tape.release_slot(snapshot.slot)

    def set_worker_snapshot(self, worker: int, snapshot: Snapshot | None) -> None:
        """Make `worker` use `snapshot`, or none, and release its previous one."""
        if snapshot:  # before the release, since the previous snapshot may be the same
            snapshot.reference_count += 1
        self.release(self._worker_snapshots.pop(worker, None))
        if snapshot:
            self._worker_snapshots[worker] = snapshot
