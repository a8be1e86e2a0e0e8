from tests.models.conftest import api, server  # noqa: F401
