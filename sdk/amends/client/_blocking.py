"""Runs the shared coroutines with no event loop. On a `BlockingTransport` they never suspend."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")
Inner = TypeVar("Inner")


class Shell(Generic[Inner]):
    """A blocking face for an object whose methods are coroutines."""

    _inner: Inner


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    coroutine.close()
    raise RuntimeError("A blocking call tried to suspend.")


def blocking(
    method: Callable[Concatenate[Inner, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Shell[Inner], P], T]:
    @functools.wraps(method)
    def call(self: Shell[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return complete(method(self._inner, *args, **kwargs))

    return call


def blocking_iterator(
    method: Callable[Concatenate[Inner, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Shell[Inner], P], Generator[T, None, None]]:
    @functools.wraps(method)
    def iterate(
        self: Shell[Inner], /, *args: P.args, **kwargs: P.kwargs
    ) -> Generator[T, None, None]:
        items = method(self._inner, *args, **kwargs)
        try:
            while True:
                yield complete(items.__anext__())
        except StopAsyncIteration:
            return
        finally:
            complete(items.aclose())

    return iterate
