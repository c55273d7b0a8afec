"""Where files from the Hugging Face Hub go, and the token that gets them."""

import dataclasses
import re

_HEADER_SAFE = re.compile(r"[!-~]+")


@dataclasses.dataclass(frozen=True)
class HubAccess:
    """`download_dir` and `hf_token`, under huggingface_hub's names. None is its default."""

    cache_dir: str | None = None
    token: str | bool | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        # The HTTP client would refuse such a token too, but its error would quote it.
        if isinstance(self.token, str) and not _HEADER_SAFE.fullmatch(self.token):
            raise ValueError("hf_token is empty, or has whitespace or a character outside ASCII")


DEFAULT_ACCESS = HubAccess()
