"""What the bodies of requests have in common."""

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from calfkit_core.content.parts import FilePart
from calfkit_server.errors import Refusal


class Body(BaseModel):
    """A field that is not known is refused, so that nobody thinks it was honoured."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Attachment(Body):
    media_type: str
    data: str = Field(description="In base64.")


def file_part(media_type: str, data: str) -> FilePart:
    """Make a file of base64 in either alphabet, which may be wrapped into lines."""
    try:
        return FilePart(media_type, data="".join(data.split()))
    except ValidationError:
        raise Refusal(422, "invalid", "A file's data is not base64.") from None
