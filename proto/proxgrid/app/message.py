"""A message from the server to a node, or the node's reply."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Final

from proxgrid.app.records import RecordDict

DEFAULT_TTL = 12 * 3600.0
MU_KEY: Final = "proximal-mu"


class MessageType:
    TRAIN: Final = "train"
    EVALUATE: Final = "evaluate"
    QUERY: Final = "query"


def parse_message_type(message_type: str) -> tuple[str, str]:
    """Its category and action: "query.size" is ("query", "size"), "train" ("train", "default")."""
    category, dot, action = message_type.partition(".")
    if category not in ("train", "evaluate", "query") or (dot and not action.isidentifier()):
        raise ValueError(
            f"{message_type!r} is no message type: use 'train', 'evaluate' or 'query', "
            f"with an optional '.action' that is a Python identifier"
        )
    return category, action or "default"


@dataclass(frozen=True, slots=True)
class Error:
    """Why a node could not do a task. Codes below 100 are proxgrid's own."""

    code: int
    reason: str | None = None


@dataclass(slots=True)
class Metadata:
    """The Grid sets the ids when it sends a message. Node 0 is the server.

    The fields are in the order of message.proto's, which the codec relies on.
    """

    run_id: int = 0
    message_id: str = ""
    src_node_id: int = 0
    dst_node_id: int = 0
    reply_to_message_id: str = ""
    group_id: str = ""
    created_at: float = 0.0
    ttl: float = DEFAULT_TTL
    message_type: str = MessageType.QUERY
    src_node_name: str = ""
    """On a reply that came through the Grid, the name of its node."""

    def for_reply(self) -> Metadata:
        return Metadata(
            run_id=self.run_id,
            src_node_id=self.dst_node_id,
            dst_node_id=self.src_node_id,
            reply_to_message_id=self.message_id,
            group_id=self.group_id,
            created_at=time.time(),
            ttl=self.ttl,
            message_type=self.message_type,
        )


class Message:
    """Either content or an error, with metadata.

    Message(content, dst_node_id, message_type)    to a node
    Message(content, reply_to=message)             a node's reply
    Message(Error(code, reason), reply_to=message)
    """

    def __init__(
        self,
        content: RecordDict | Error | None = None,
        dst_node_id: int | None = None,
        message_type: str | None = None,
        *,
        error: Error | None = None,
        ttl: float | None = None,
        group_id: str | None = None,
        reply_to: Message | None = None,
        metadata: Metadata | None = None,
    ) -> None:
        outcome = content if error is None else error
        if not isinstance(outcome, (RecordDict, Error)):
            raise TypeError(
                f"a Message holds a RecordDict or an Error, not {type(outcome).__name__}"
            )
        if content is not None and error is not None:
            raise TypeError("a Message holds content or an error, not both")
        if ttl is not None and not ttl > 0:
            raise ValueError(f"ttl must be a positive number of seconds, not {ttl!r}")
        self._outcome = outcome
        if metadata is not None:
            self.metadata = metadata
        elif reply_to is not None:
            self.metadata = reply_to.metadata.for_reply()
        elif dst_node_id is None or message_type is None or isinstance(outcome, Error):
            raise TypeError(
                "a reply needs reply_to=; a message to a node needs content, dst_node_id and "
                "message_type"
            )
        else:
            parse_message_type(message_type)
            self.metadata = Metadata(
                dst_node_id=int(dst_node_id),
                group_id=str(group_id or ""),
                created_at=time.time(),
                ttl=ttl or DEFAULT_TTL,
                message_type=message_type,
            )

    @property
    def content(self) -> RecordDict:
        if isinstance(self._outcome, Error):
            raise ValueError(
                f"this message has no content, but an error (check has_error() first): "
                f"{self._outcome.reason}"
            )
        return self._outcome

    @content.setter
    def content(self, content: RecordDict) -> None:
        if not isinstance(content, RecordDict):
            raise TypeError(f"content is a RecordDict, not {type(content).__name__}")
        self._outcome = content

    @property
    def error(self) -> Error:
        if not isinstance(self._outcome, Error):
            raise ValueError("this message has no error; check has_error() first")
        return self._outcome

    def has_content(self) -> bool:
        return not self.has_error()

    def has_error(self) -> bool:
        return isinstance(self._outcome, Error)

    def __repr__(self) -> str:
        return f"Message({self._outcome!r}, metadata={self.metadata!r})"
