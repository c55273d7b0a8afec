"""What all routes work with."""

from stepgraph.async_llm import AsyncLLM
from stepgraph.models.pooling import PoolingConfig
from stepgraph.runtime.text.tokenizer import Tokenizer, require_tokenizer
from stepgraph.server.admission import AdmissionControl
from stepgraph.server.errors import ApiError
from stepgraph.server.models import ServedModels
from stepgraph.server.settings import ServerSettings


class Backend:
    """Owns the served models' names and the queue's count, beside the engine and the flags."""

    def __init__(self, engine: AsyncLLM, settings: ServerSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.info = engine.client.info
        self.models = ServedModels(engine, settings.served_model_name)
        self.admission = AdmissionControl(engine.client, settings.max_queued_seqs)

    @property
    def tokenizer(self) -> Tokenizer:
        return require_tokenizer(self.engine.client.tokenizer)

    def require_generation(self) -> None:
        if not self.info.generates:
            message = "the model only pools; use /v1/embeddings, /classify, /score or /pooling"
            raise ApiError(400, message, "model")

    def require_pooling(self) -> PoolingConfig:
        if self.info.pooling is None:
            raise ApiError(400, "the model generates; this route needs --runner pooling", "model")
        return self.info.pooling
