import pytest

from tests.privacy.reference import Tagger, examples


@pytest.fixture
def model():
    return Tagger()


@pytest.fixture
def batch():
    return examples(14)
