import torch
from time_vllm import random_weights, rows_of
from transformers import AutoConfig, AutoModelForCausalLM


def test_every_engine_gets_the_same_weights():
    sizes = {"vocab_size": 32, "hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 8}
    config = AutoConfig.for_model("qwen3_moe", **sizes, num_hidden_layers=2, head_dim=8)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    first, second = ({name: x.clone() for name, x in random_weights(model, "cpu")} for _ in "12")
    assert first.keys() == dict(model.named_parameters()).keys()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    routers = [first[f"model.layers.{at}.mlp.gate.weight"] for at in (0, 1)]
    assert not torch.equal(*routers)
    assert all(x.is_meta for x in model.parameters())


def test_a_mode_that_fails_keeps_its_row():
    results = {"normal": {"times": [4.0], "tokens": 9}, "invariant": None}
    results["samebits"] = {"times": [2.0], "tokens": 8}
    rows = [list(row.values())[1:] for row in rows_of("M", results, [1])]
    assert rows[1:] == [["invariant", "failed", [], ""], ["samebits", [2.0], [0.5], 8]]
