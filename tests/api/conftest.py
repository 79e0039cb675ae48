"""The targets on which compiled models run."""

import pytest


@pytest.fixture(params=["cpu", "opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    return request.param
