from tests.training.conftest import adapters, retrained, setup  # noqa: F401
