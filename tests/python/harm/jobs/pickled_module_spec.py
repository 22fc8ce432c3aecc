"""A launcher sends torch's spec to its workers, before or after it has imported torch."""

# harm: alone any_torch
import importlib.util
import pickle

spec = pickle.loads(pickle.dumps(importlib.util.find_spec("torch")))

import torch  # noqa: E402

assert pickle.loads(pickle.dumps(torch.__spec__)).origin == spec.origin
