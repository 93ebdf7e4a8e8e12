"""An invitation as one word of text."""

import base64

from google.protobuf.message import DecodeError

from proxgrid.app.errors import ProxgridError
from proxgrid.v1.grid_pb2 import Invitation

PREFIX = "pg1_"
TOKEN_BYTES = 16


def to_text(invitation: Invitation) -> str:
    return PREFIX + base64.urlsafe_b64encode(invitation.SerializeToString()).decode().rstrip("=")


def from_text(text: str) -> Invitation:
    """Quotes around it, and line breaks that a mail or a terminal put in it, do no harm."""
    word = "".join(text.split()).strip("\ufeff'\"`‘’“”")
    try:
        invitation = Invitation.FromString(
            base64.urlsafe_b64decode(word.removeprefix(PREFIX) + "==")
        )
        if word.startswith(PREFIX) and invitation.roots and len(invitation.token) == TOKEN_BYTES:
            return invitation
    except (ValueError, DecodeError):
        pass
    raise ProxgridError(
        f"that is not a whole invitation: copy all of the word that `proxgrid invite` prints, "
        f"which starts with {PREFIX}"
    )
