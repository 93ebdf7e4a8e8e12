"""A node's handlers, and the mods around them."""

from collections.abc import Callable, Sequence

from proxgrid.app import Context, Message, MessageType
from proxgrid.app.errors import ProxgridError
from proxgrid.app.lifespan import HasLifespan
from proxgrid.app.message import parse_message_type

ClientAppCallable = Callable[[Message, Context], Message]
Mod = Callable[[Message, Context, ClientAppCallable], Message]
Decorator = Callable[[ClientAppCallable], ClientAppCallable]


class ClientApp(HasLifespan):
    """Routes each message to the handler for its type.

    A mod is `(message, context, call_next) -> Message`. The first in a list is outermost, and the
    app's mods are outside a handler's own.
    """

    def __init__(self, *, mods: Sequence[Mod] | None = None) -> None:
        super().__init__()
        self._mods = list(mods or ())
        self._handlers: dict[tuple[str, str], ClientAppCallable] = {}

    def train(self, action: str = "default", *, mods: Sequence[Mod] | None = None) -> Decorator:
        return self._register(MessageType.TRAIN, action, mods)

    def evaluate(self, action: str = "default", *, mods: Sequence[Mod] | None = None) -> Decorator:
        return self._register(MessageType.EVALUATE, action, mods)

    def query(self, action: str = "default", *, mods: Sequence[Mod] | None = None) -> Decorator:
        return self._register(MessageType.QUERY, action, mods)

    def __call__(self, message: Message, context: Context) -> Message:
        route = parse_message_type(message.metadata.message_type)
        if route not in self._handlers:
            raise ProxgridError(f"the client app has no {_spelling(*route)} handler")
        with self._lifespan(context):
            return self._handlers[route](message, context)

    def _register(self, category: str, action: str, mods: Sequence[Mod] | None) -> Decorator:
        if not isinstance(action, str):
            raise TypeError(f"write @app.{category}() with its parentheses")
        route = parse_message_type(f"{category}.{action}")

        def register(handler: ClientAppCallable) -> ClientAppCallable:
            if route in self._handlers:
                raise ValueError(f"the client app already has an {_spelling(*route)} handler")
            call = _step(handler)
            for mod in reversed([*self._mods, *(mods or ())]):
                call = _step(mod, call)
            self._handlers[route] = call
            return handler

        return register


def _step(function: Callable[..., object], *call_next: ClientAppCallable) -> ClientAppCallable:
    def call(message: Message, context: Context) -> Message:
        reply = function(message, context, *call_next)
        if not isinstance(reply, Message):
            raise ProxgridError(
                f"{getattr(function, '__name__', function)} returned {type(reply).__name__}; "
                f"it must return Message(RecordDict(...), reply_to=message)"
            )
        return reply

    return call


def _spelling(category: str, action: str) -> str:
    return f"@app.{category}({'' if action == 'default' else repr(action)})"
