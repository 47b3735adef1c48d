import pytest

from samebits.models import ModelPatch


@pytest.fixture(autouse=True)
def no_patch_outlives_its_test(monkeypatch):
    """A model's patch also replaces TRL's and verl's functions, which other tests compare with."""
    handles, create = [], ModelPatch.__init__

    def remember(handle, *args):
        create(handle, *args)
        handles.append(handle)

    monkeypatch.setattr(ModelPatch, "__init__", remember)
    yield
    for handle in reversed(handles):
        handle.undo()
