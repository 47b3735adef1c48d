"""Run without SAMEBITS_VLLM, as a control: replaces a pickled call with vLLM's own results."""

import pickle
import sys
from pathlib import Path

from vllm import LLM

if __name__ == "__main__":
    path = Path(sys.argv[1])
    options, requests = pickle.loads(path.read_bytes())
    uncompiled = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    llm = LLM(**options, compilation_config=uncompiled, gdn_prefill_backend="triton")
    path.write_bytes(pickle.dumps(llm.generate(*requests, use_tqdm=False)))
