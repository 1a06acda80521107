"""A GPU that is not there. It plans as a real one does, and runs nothing."""

import importlib
import pkgutil
from unittest import mock

import tailrace as tr
from tailrace.executor import session as sessions
from tailrace.kernels import gpu
from tailrace.kernels.cpu.device import CpuDevice
from tailrace.kernels.gpu.copy import copy
from tailrace.kernels.gpu.fusion import fuse
from tailrace.kernels.gpu.grids import bucket
from tailrace.kernels.gpu.runtime.tasks import TaskList


class AbsentGpu(CpuDevice):
    kind = "gpu"
    narrow_activations = True
    bucket, copy, fuse = staticmethod(bucket), staticmethod(copy), staticmethod(fuse)

    def __init__(self, conditional_nodes=True, architecture=90):
        super().__init__(1)
        self.architecture = architecture
        self.conditional_nodes, self.task_lists = conditional_nodes, []

    def enable_native(self):
        for module in pkgutil.iter_modules(gpu.__path__):
            if module.name != "device":  # which needs CuPy
                importlib.import_module(f"{gpu.__name__}.{module.name}")

    def load(self, items, budget):
        self.task_lists.append(tasks := TaskList(items, self.conditional_nodes))
        return tasks  # which has the `sizes` of a program

    def session(self, graph, **options):
        """For `warm_up` and `explain`."""
        self.precision = options.get("precision", "float32")
        with mock.patch.object(sessions, "open_device", lambda *_: self):
            return tr.Session(graph, "gpu", **options)

    def entries(self):
        """Each kernel of the plans so far, once."""
        return list({entry.text: entry for tasks in self.task_lists for entry in tasks.entries()}.values())
