"""What both server apps and client apps handle."""

from proxgrid.app.array import Array
from proxgrid.app.context import Context, UserConfig
from proxgrid.app.message import Error, Message, MessageType, Metadata
from proxgrid.app.records import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

__all__ = [
    "Array",
    "ArrayRecord",
    "ConfigRecord",
    "Context",
    "Error",
    "Message",
    "MessageType",
    "Metadata",
    "MetricRecord",
    "RecordDict",
    "UserConfig",
]
