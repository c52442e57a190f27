"""The worker with which benchmarks/submissions.py checks the check: a written file's whole answer, on other inputs."""

import time

import torch

from autotune.launches.standin.sample import Sample
from autotune.leaderboard.harness import load_custom_kernel
from autotune.leaderboard.submission_runner import SubmissionRunner
from autotune.workers.cpu_runner import CPU


class WholeAnswers(SubmissionRunner):
    def error(self, document, shape, emulates: bool, seconds: float) -> float:
        """The worst of its rows' and columns' distances from the task's reference, as a part of their norms."""
        deadline, data = time.monotonic() + seconds, self.make_inputs(shape, CPU, 1)
        if self._aiter:
            self._aiter.stop()
        with self.gpu.running():
            right = self.task.reference(*data).float().flatten(0, -2)
            custom_kernel = load_custom_kernel(document, {}, self._scratch, None)
        if self._aiter:
            self._aiter.start(Sample(), deadline, frozenset() if emulates else None)
        found = self.call(custom_kernel, [data], Sample(), deadline).output.float().reshape(right.shape)
        gaps = [(found - right).norm(dim=dim) / right.norm(dim=dim) for dim in (0, 1)]
        return float(torch.cat(gaps).nan_to_num(float("inf")).max())
