"""The `lifespan` decorator that both kinds of app have."""

import contextlib
import inspect
from collections.abc import Callable, Iterator

from proxgrid.app.context import Context

Lifespan = Callable[[Context], Iterator[None]]


class HasLifespan:
    def __init__(self) -> None:
        self._lifespan: Callable[[Context], contextlib.AbstractContextManager[object]] = (
            contextlib.nullcontext
        )

    def lifespan(self) -> Callable[[Lifespan], Lifespan]:
        """Register a generator whose one `yield` stands for each call of the app.

        What follows the `yield` runs even if the app raised.
        """

        def register(function: Lifespan) -> Lifespan:
            if not inspect.isgeneratorfunction(function):
                raise TypeError(f"the lifespan {function.__name__} must yield once")

            @contextlib.contextmanager
            def around(context: Context) -> Iterator[None]:
                with contextlib.ExitStack() as stack:
                    inner = contextlib.contextmanager(function)(context)
                    inner.__enter__()
                    stack.callback(inner.__exit__, None, None, None)
                    yield

            self._lifespan = around
            return function

        return register
