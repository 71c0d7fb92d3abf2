import pytest
from served import bleeding, serving


@pytest.fixture(scope="module")
def client():
    with serving(bleeding().assessor) as client:
        yield client
