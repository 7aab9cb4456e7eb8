import pytest

from tests.cli.project import Project


@pytest.fixture
def project(tmp_path, model_folder):
    made = Project(tmp_path, model_folder)
    yield made
    made.close()
