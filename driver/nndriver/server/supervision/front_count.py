"""How many fronts a service has when its operator does not say."""

_MOST_CORES_WITHOUT_FRONTS = 4
_MOST_FRONTS = 8  # Beyond this, the worker is the limit.


def default_fronts(cores: int, has_gpu: bool) -> int:
    """Without a GPU, models need the cores more than parsing does."""
    if cores <= _MOST_CORES_WITHOUT_FRONTS or not has_gpu:
        return 0
    return min(cores // 2, _MOST_FRONTS)
