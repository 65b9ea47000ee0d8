"""Small checkpoints that recite given replies to given prompts, through the real processes.

The layers stay random, so every position has a hidden state of its own. The head is then solved
for, so that each of those states yields the reply's next token. Any other prompt gets noise.
"""

import json
import re

import numpy as np

from deltafin_pipe import Engine
from deltafin_pipe.readers.tensors import from_floats
from support.checkpoints import make_granite, make_k3, make_qwen
from support.vocabularies import CONTROLS, control_id

_HIDDEN = 384  # well above the number of scripted tokens, and below the vocabulary's size
_MAKERS = {
    "k3": lambda folder: make_k3(folder, hidden_size=_HIDDEN),
    "qwen": lambda folder: make_qwen(folder, hidden_size=_HIDDEN),
    "granite": lambda folder: make_granite(folder, hidden_size=_HIDDEN, tie_word_embeddings=False),
}


def make_scripted(folder, style, scripts):
    """A script is (prompt, ChatOptions or None, reply). Replies spell out control tokens."""
    _MAKERS[style](folder)
    logits, wanted = [], []
    with Engine(folder, dtype="float32", threads=1) as engine:
        for prompt, chat, reply in scripts:
            ids, reply_ids = engine.encode(prompt, chat), _tokens(engine, style, reply)
            logits.append(engine._record(ids + reply_ids[:-1]).logits[len(ids) - 1 :])
            wanted += reply_ids
    path, start, shape = _find_head(folder)
    stored = np.fromfile(path, np.uint16, shape[0] * shape[1], offset=start).reshape(shape)
    head = (stored.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    hidden = np.linalg.lstsq(head, np.concatenate(logits).T)[0].T
    solved = np.linalg.lstsq(hidden, 20 * np.eye(shape[0])[wanted])[0].T
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(from_floats(np.ascontiguousarray(solved, np.float32), "BF16").tobytes())
    return folder


def _tokens(engine, style, reply):
    ids = []
    for part in filter(None, re.split(f"({'|'.join(map(re.escape, CONTROLS[style]))})", reply)):
        ids += [control_id(style, part)] if part in CONTROLS[style] else engine.encode(part)
    return ids


def _find_head(folder):
    for path in folder.glob("*.safetensors"):
        with open(path, "rb") as file:
            size = int.from_bytes(file.read(8), "little")
            for name, entry in json.loads(file.read(size)).items():
                if name.endswith("lm_head.weight"):
                    return path, 8 + size + entry["data_offsets"][0], entry["shape"]
    raise LookupError(f"{folder} has no head of its own")
