"""What ColBERT does to the tokens of a query and of a document."""

import numpy as np

from stepgraph.config import checks
from stepgraph.models.layers.token_flags import UNATTENDED
from stepgraph.models.pooling import QUERY, LateInteraction
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.text.tokenizer import Tokenizer


class LateInteractionTokens:
    """A request's `prompt_name` is its role. Without one, a prompt is left as it is."""

    def __init__(self, settings: LateInteraction, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._settings = settings
        self._max_model_len = max_model_len
        for marker in settings.markers:
            _keep_whole(marker, tokenizer)
        ids = map(tokenizer.token_id, settings.skiplist)
        self._skipped_ids = np.array([token_id for token_id in ids if token_id is not None], int)
        if settings.expansion:
            self._expansion_id = _expansion_id(settings.expansion.token, tokenizer)

    def with_length_limit(self, raw: RawRequest) -> RawRequest:
        """The checkpoint's length for the role applies unless the request has a shorter one."""
        limit = self._settings.max_tokens(getattr(raw.params, "prompt_name", None))
        if limit is None:
            return raw
        asked = raw.truncate_prompt_tokens
        if asked not in (None, -1) and checks.integer("truncate_prompt_tokens", asked, 1) < limit:
            return raw
        return raw._replace(truncate_prompt_tokens=min(limit, self._max_model_len))

    def expand(self, token_ids: np.ndarray, role: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The ids of a query with its padding, and the same with the model's flags."""
        expansion = self._settings.expansion
        if role != QUERY or expansion is None:
            return token_ids, token_ids
        count = max(0, min(expansion.length, self._max_model_len) - len(token_ids))
        padding = np.full(count, self._expansion_id, np.int32)
        flagged = padding if expansion.is_attended else padding | UNATTENDED
        return np.concatenate([token_ids, padding]), np.concatenate([token_ids, flagged])

    def kept_tokens(self, token_ids: np.ndarray, role: str | None) -> np.ndarray | None:
        """Whether each token keeps its vector. None if all do."""
        if role not in self._settings.skiplist_roles or not len(self._skipped_ids):
            return None
        return ~np.isin(token_ids, self._skipped_ids)


def _keep_whole(marker: str, tokenizer: Tokenizer) -> None:
    """A tokenizer splits an entry of its vocabulary such as "[unused0]", unless it was added."""
    for token in (marker, marker.strip()):
        token_id = tokenizer.token_id(token)
        if token_id is not None:
            if tokenizer.encode([token], False) != [[token_id]]:
                tokenizer.of_transformers().add_tokens([token], special_tokens=True)
            return


def _expansion_id(token: str | None, tokenizer: Tokenizer) -> int:
    named = tokenizer.wrapped.special_tokens_map
    token = token or named.get("mask_token") or named.get("eos_token")
    token_id = tokenizer.token_id(str(token))
    if token_id is None:
        raise ValueError(f"query expansion needs a mask token, and the tokenizer has no {token!r}")
    return token_id
