"""A replica's memory and health, without Ray."""

from dataclasses import replace

import pytest
from PIL import Image

from headcount.inference.backends.openvino import OpenVinoBackend
from headcount.models.model_directory import load_model
from headcount.serving import replica
from headcount.serving.replica import CountHandler, CountRequest
from support.factories import encode_image


@pytest.fixture
def handler():
    return CountHandler({"a": load_model("mcnn-a")}, "cpu", "auto", 1)


def fail_inference(self, pixels):
    raise RuntimeError("CUDA error: unspecified launch failure")


def test_memory_returns_after_a_large_image(handler, jpeg, monkeypatch):
    """benchmarks/service.py repeats this on a real replica, with 159 megapixels."""
    monkeypatch.setattr(replica, "RELOAD_PIXEL_COUNT", 10**6)
    expected_count = handler.count_image(CountRequest("a"), jpeg).count
    initial_bytes = replica.psutil.Process().memory_info().rss
    assert handler.count_image(CountRequest("a"), encode_image(Image.new("1", (1500, 1500)), "PNG")).width == 1500
    assert replica.psutil.Process().memory_info().rss < initial_bytes + 100e6
    assert handler.count_image(CountRequest("a"), jpeg).count == expected_count


def test_a_persistent_inference_failure_fails_the_health_check(handler, jpeg, monkeypatch):
    assert handler.count_image(CountRequest("a"), b"x").code == "bad_image"
    with monkeypatch.context() as patch:
        patch.setattr(OpenVinoBackend, "__call__", fail_inference)
        handler.check_health()  # On a CPU, there is no probe until a request has failed.
        assert handler.count_image(CountRequest("a"), jpeg).code == "internal"
        for _ in range(3):
            with pytest.raises(RuntimeError, match="CUDA"):
                handler.check_health()
    handler.check_health()


def test_an_idle_gpu_replica_is_probed(handler, monkeypatch):
    monkeypatch.setattr(handler, "_uses_cuda", True)
    monkeypatch.setattr(OpenVinoBackend, "__call__", fail_inference)
    with pytest.raises(RuntimeError, match="CUDA"):
        handler.check_health()


def test_the_least_recently_used_model_is_unloaded(jpeg, monkeypatch):
    monkeypatch.setattr(replica, "MAX_LOADED_MODELS", 2)
    model = load_model("mcnn-a")
    handler = CountHandler({name: replace(model, name=name) for name in "abc"}, "cpu", "auto", 1)
    assert [handler.count_image(CountRequest(name), jpeg).model for name in "ac"] == ["a", "c"]
    assert list(handler._pool._counters) == ["a", "c"]
