import pytest

from tests.workflows.runner import serve_github


@pytest.fixture
def github(tmp_path):
    with serve_github(tmp_path / "github") as served:
        yield served
