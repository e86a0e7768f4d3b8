"""An engine, and the thread that hands its events to whoever waits for them.

Callers sleep in Python's own queues rather than in the engine, so Ctrl-C and asyncio reach them
without polling.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from tqdm.auto import tqdm

from . import _core

Delivery = tuple[int, _core.Event]
"""An event, after the place of its request among those submitted together."""

_LOG_LEVELS = {1: logging.INFO, 2: logging.WARNING}


def _forward_log() -> None:
    for level, line in _core.take_log():
        logging.getLogger("warploom").log(_LOG_LEVELS.get(level, logging.ERROR), "%s", line)


class Dispatcher:
    def __init__(self, model: str, options: _core.Options) -> None:
        self._process = os.getpid()
        self._stopped = False
        self._engine: _core.Engine | None = None
        self._tags = itertools.count(1)
        self._routes: dict[int, tuple[int, Callable[[Delivery], None]]] = {}
        opened: Future[None] = Future()
        # Python joins other threads before it runs the exit handler that stops this one.
        self._thread = threading.Thread(
            target=self._run, args=(model, options, opened), name="warploom", daemon=True
        )
        self._thread.start()
        try:
            opened.result()
        except BaseException:
            self._shut_down()
            raise
        finally:
            _forward_log()

    @property
    def engine(self) -> _core.Engine:
        if os.getpid() != self._process:
            raise RuntimeError("an LLM does not survive fork(); make one in this process")
        if (engine := self._engine) is None or self._stopped:
            raise RuntimeError("this LLM has been shut down")
        return engine

    def stop(self) -> None:
        if os.getpid() == self._process:
            self._shut_down()
            if threading.current_thread() is not self._thread:  # The collector runs anywhere.
                self._thread.join()

    def events(self, requests: Sequence[_core.Request]) -> Generator[Delivery, None, None]:
        """Submits them. Closing the generator cancels those that have not finished."""
        queue: SimpleQueue[Delivery] = SimpleQueue()
        with _Submission(self, requests, queue.put) as submission:
            submission.start()
            while submission.unfinished:
                yield submission.accept(queue.get())

    async def events_async(
        self, requests: Sequence[_core.Request]
    ) -> AsyncGenerator[Delivery, None]:
        queue: asyncio.Queue[Delivery] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(delivery: Delivery) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(queue.put_nowait, delivery)

        with _Submission(self, requests, deliver) as submission:
            await asyncio.to_thread(submission.start)  # It tokenizes and compiles grammars.
            while submission.unfinished:
                yield submission.accept(await queue.get())

    def _shut_down(self) -> None:
        self._stopped = True
        if engine := self._engine:
            engine.shutdown()

    def _run(self, model: str, options: _core.Options, opened: Future[None]) -> None:
        try:
            self._engine = engine = self._open(model, options)
        except Exception as error:
            opened.set_exception(error)
            return
        opened.set_result(None)
        if self._stopped:  # Ctrl-C came while it loaded.
            engine.shutdown()
        while event := engine.wait():
            if route := self._routes.get(event.tag):
                place, deliver = route
                deliver((place, event))
        self._engine = None

    def _open(self, model: str, options: _core.Options) -> _core.Engine:
        with contextlib.ExitStack() as stack:
            bars = {}

            def progress(file: str, done: int, total: int) -> bool:
                if file not in bars:
                    bar = tqdm(desc=file, total=total, unit="B", unit_scale=True, disable=None)
                    bars[file] = stack.enter_context(bar)
                bars[file].update(done - bars[file].n)
                return not self._stopped

            return _core.Engine(model, options, progress)


class _Submission:
    """Requests that are submitted together, and cancelled at the end of a `with` block."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        requests: Sequence[_core.Request],
        deliver: Callable[[Delivery], None],
    ) -> None:
        self.unfinished = len(requests)
        self._engine = dispatcher.engine
        self._routes = dispatcher._routes
        self._requests = requests
        self._ids: list[list[int]] = []
        self._left = False
        # An event may come before its id is known, so it is routed by a tag of ours.
        for place, request in enumerate(requests):
            request.tag = next(dispatcher._tags)
            self._routes[request.tag] = (place, deliver)

    def __enter__(self) -> "_Submission":
        return self

    def __exit__(self, *_: object) -> None:
        self._left = True
        self._cancel()
        for request in self._requests:
            del self._routes[request.tag]
        _forward_log()

    def start(self) -> None:
        """May run on another thread, and end after the block has."""
        if self._requests:
            # No bytecode runs between submitting and keeping the ids, so Ctrl-C cannot lose them.
            self._ids.extend(map(self._engine.submit, [self._requests]))
        if self._left:
            self._cancel()

    def accept(self, delivery: Delivery) -> Delivery:
        _, event = delivery
        event.check()
        self.unfinished -= event.finish_reason is not None
        return delivery

    def _cancel(self) -> None:
        for ids in self._ids:
            self._engine.cancel(ids)
