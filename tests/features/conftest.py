import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Overrides for exact results, with graphs and overlap on where there is a GPU."""
    limits = ("scheduler.max_batch_tokens=64", "scheduler.max_running=4", "cache.page_size=16")
    return (f"device={request.param}", "dtype=float32", *limits)
