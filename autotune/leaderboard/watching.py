"""The coordinator's handle on the worker that runs a submission on a stand-in GPU."""

from collections.abc import Mapping, Sequence

from autotune.core.devices import Device
from autotune.formats.document import Document
from autotune.leaderboard.harness import scratch_for
from autotune.leaderboard.parameters import Seen
from autotune.leaderboard.submission import Edits, Submission
from autotune.records import Shape
from autotune.workers.process import Crew, Worker, WorkerError
from autotune.workers.transport import pack

_WATCHER = "autotune.leaderboard.watcher:Watcher"
_LIMIT_S = 120.0  # for loading the file and calling it for every shape


class Watch:
    """Every version of the file is run for the same shapes, since what it caches for one may serve the next."""

    def __init__(self, submission: Submission, shapes: Sequence[Shape], device: Device) -> None:
        self.shapes, code = list(shapes), submission.document.code
        scratch = scratch_for(submission.document, submission.task)
        uses_triton = "triton" in code or bool(scratch)
        self._crew = Crew(uses_triton)
        self._arguments = (pack(submission.task), device, uses_triton, scratch)
        self._worker: Worker | None = None

    def edited(self, submission: Submission, edits: Edits) -> Mapping[Shape, Seen]:
        return self._watch(submission.document, submission.replacements(edits))

    def as_written(self, document: Document) -> Mapping[Shape, Seen]:
        return self._watch(document, {})

    def _watch(self, document: Document, replacements: object) -> Mapping[Shape, Seen]:
        try:
            if not (self._worker and self._worker.alive):
                self._worker = Worker(self._crew, _WATCHER, *self._arguments)
            plain = Document(document.path, document.text)  # without its cached tree
            return self._worker.call("watch", plain, replacements, self.shapes, timeout=_LIMIT_S)
        except WorkerError as error:
            return dict.fromkeys(self.shapes, Seen(error=str(error)))

    def close(self) -> None:
        try:
            if self._worker:
                self._worker.close()
        finally:
            self._crew.close()
