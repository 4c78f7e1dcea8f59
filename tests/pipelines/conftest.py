import pytest

from headcount.inference import counter_pool
from support.count_tables import get_shared_counter
from support.factories import (
    encode_image,
)


@pytest.fixture
def share_counters(monkeypatch):
    monkeypatch.setattr(counter_pool, "Counter", get_shared_counter)


@pytest.fixture
def jpegs(photo):
    return [encode_image(photo.crop((9 * index, 0, 9 * index + 64, 48)), "JPEG") for index in range(8)]
