import torch

from samebits.core.autocast import any_autocast, autocast_input


def test_only_what_autocast_would_round_is_rounded():
    x = torch.ones(2)
    assert not any_autocast()
    assert autocast_input(x) is x
    with torch.autocast("cpu", torch.float16):
        assert any_autocast()
        assert autocast_input(x).dtype is autocast_input(x.bfloat16()).dtype is torch.float16
        assert all(autocast_input(y) is y for y in (x.double(), x.long(), x.to("meta"), None))
