import pytest
from support import FAMILIES, tiny_backbone


@pytest.fixture(params=FAMILIES)
def backbone(request):
    return tiny_backbone(request.param)
