"""Runs framework code in child processes, so that its memory is returned and its log noise stays out of ours."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from hubtool.common.cache import scratch_folder
from hubtool.common.cores import core_count, cpu_quota
from hubtool.common.errors import InputError
from hubtool.common.progress import Advance, follow, layers_step, log

P = ParamSpec("P")
T = TypeVar("T")

_PIPE_BYTES = 1 << 20
_POLL_SECONDS = 0.1
_WORKER_NAME_VARIABLE = "HUBTOOL_WORKER"
_QUIET_AND_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONUTF8": "1",
    "TORCHDYNAMO_DISABLE": "1",  # or bitsandbytes would call a C++ compiler
}
# Blocks are spread over the cores by hubtool, so BLAS's own threads, and torch's while they idle, only slow it down.
_THREAD_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}


class FrameworkError(InputError):
    """A library raised an error inside a worker. Callers add the explanation."""


class WorkerBug(Exception):
    """hubtool's own code failed inside a worker, so neither the source nor the release is known to be wrong."""


def is_debugging() -> bool:
    return os.environ.get("HUBTOOL_DEBUG", "0") not in ("", "0")


class Pending(Future[T]):
    """The future result of a call in a worker."""

    layers: tuple[str, int, int] | None = None
    """What a model's run counts, which is layers or samples, then how many are done, and the total."""

    bytes_done = 0
    """The bytes that the call's `step` has counted."""

    def counting(self, advance: Advance) -> T:
        """Returns the result. While it waits, it passes on the bytes that the call counts."""
        follow(advance, lambda: self.bytes_done, lambda seconds: bool(wait([self], seconds).done))
        return self.result()

    def wait_for_first_layer(self) -> None:
        """Returns once a layer of the model has run, or the call has ended."""
        while not (self.layers or self.done()):
            wait([self], _POLL_SECONDS)

    def watch(self, description: str, meanwhile: Iterator[object] | None = None, unit: str = "layer") -> T:
        """Returns the result, showing the progress of the model's run. While it waits, it advances `meanwhile`."""
        with layers_step(description, unit) as show:
            while not self.done():
                if meanwhile is None or next(meanwhile, self) is self:
                    wait([self], _POLL_SECONDS)
                if self.layers and self.layers[0] == unit:
                    show(*self.layers[1:])
        return self.result()


class _Child:
    def __init__(self, name: str, hidden_modules: Sequence[str]) -> None:
        self.name = name
        self.cleanup = ExitStack()
        inherited = {key: value for key, value in os.environ.items() if "TOKEN" not in key.split("_")}
        # torch ignores a container's quota, and would start a thread for each of the machine's cores.
        environment = {"OMP_NUM_THREADS": str(core_count())} if cpu_quota() else {}
        environment |= inherited | _QUIET_AND_OFFLINE | _THREAD_SETTINGS | {_WORKER_NAME_VARIABLE: name}
        environment |= {"HF_MODULES_CACHE": str(self.cleanup.enter_context(scratch_folder()))}
        self.stderr = self.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # -P keeps the working folder, which may be somebody's checkpoint, off the import path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hubtool.common.worker_loop", *hidden_modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.stderr,
            env=environment,
            pipesize=_PIPE_BYTES,
        )
        self.queue = ThreadPoolExecutor(1)
        self.last_call: Future[None] | None = None

    def answer(self, request: bytes, pending: Pending[Any]) -> None:
        try:
            pending.set_result(self._exchange(request, pending))
        except Exception as error:
            pending.set_exception(error)

    def _exchange(self, request: bytes, pending: Pending[Any]) -> object:
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(request, self.process.stdin, protocol=5)
            self.process.stdin.flush()
            kind, *content = pickle.load(self.process.stdout)
            while kind in ("layers", "bytes", "log"):
                if kind == "layers":
                    pending.layers = tuple(content)
                elif kind == "bytes":
                    pending.bytes_done += content[0]
                else:
                    log.log(*content)
                kind, *content = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.process.wait()
            self.stderr.seek(0)
            last_line = self.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(
                f"The {self.name} process stopped with status {status} ({last_line or 'no message'}). "
                "If memory ran out, free some or use --verify load."
            ) from None
        if kind == "result":
            return content[0]
        error, traceback = content
        if is_debugging():
            log.info(f"In the {self.name} process:\n{traceback}")
        raise error

    def stop(self) -> None:
        self.process.kill()
        self.queue.shutdown()  # each call that still waits fails at once, on the closed pipe
        with suppress(OSError), self.process:  # closes the pipes, and waits
            pass
        self.cleanup.close()


class Worker:
    """One child process, started on first use, that runs module-level functions in the order submitted."""

    def __init__(self, name: str, hidden_modules: Sequence[str] = ()) -> None:
        self._name, self._hidden_modules = name, hidden_modules
        self._child: _Child | None = None
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):  # a forked copy of this process must not share the pipes
            os.register_at_fork(after_in_child=lambda: setattr(self, "_child", None))

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Pending[T]:
        request = pickle.dumps((Path.cwd(), os.environ.get("HUBTOOL_MEMORY", ""), function, args, kwargs), protocol=5)
        with self._lock:
            if self._child is None or self._child.process.poll() is not None:
                self.stop()
                self._child = _Child(self._name, self._hidden_modules)
            pending: Pending[T] = Pending()
            self._child.last_call = self._child.queue.submit(self._child.answer, request, pending)
            return pending

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if os.environ.get(_WORKER_NAME_VARIABLE) == self._name:  # a lazy tensor that this very worker was sent
            return function(*args, **kwargs)
        return self.submit(function, *args, **kwargs).result()

    def stop_if_idle(self) -> None:
        """Frees the worker's memory, at the cost of importing its framework again."""
        with self._lock:
            if self._child and self._child.last_call and self._child.last_call.done():
                self.stop()

    def stop(self) -> None:
        with self._lock:
            if self._child:
                self._child.stop()
            self._child = None


# Each framework imports its hidden modules if it finds them, which takes time and memory and is of no use here.
TORCH = Worker("torch", hidden_modules=("keras", "triton"))
TENSORFLOW = Worker("TensorFlow", hidden_modules=("keras", "scipy", "h5py"))
_open_scopes: list[None] = []


@contextmanager
def worker_scope(*, keep: bool = True) -> Iterator[None]:
    """Ends the workers if the outermost scope fails, or is not to `keep` them. Otherwise they serve the next call."""
    _open_scopes.append(None)
    try:
        yield
    except BaseException:
        keep = False  # a worker may still be running a call whose result nobody wants
        raise
    finally:
        _open_scopes.pop()
        if not keep and not _open_scopes:
            _stop_workers()


@atexit.register
def _stop_workers() -> None:
    TORCH.stop()
    TENSORFLOW.stop()
