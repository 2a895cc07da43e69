import pytest

from disagg_transfer.payload import registry


@pytest.fixture
def own_registry():
    """What a test registers is gone after it."""
    tables = [(table, table.copy()) for table in (registry.by_class, registry.by_name)]
    yield
    for table, saved in tables:
        table.clear()
        table.update(saved)
