"""A vLLM worker that runs out of memory with more than two sequences."""

from rlkit.cluster.vllm import worker_extension
from tests.support.faults import run_out


class Cramped(worker_extension.WorkerExtension):
    def report_lack_of_memory(self, path):
        execute = self.execute_model
        self.execute_model = lambda work: run_out() if len(work.num_scheduled_tokens) > 2 else execute(work)
        super().report_lack_of_memory(path)
