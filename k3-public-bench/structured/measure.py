"""Whether constrained answers are valid, and what their masks cost. See results/STRUCTURED.md.

measure.py answers         adds Granite's answers to answers.jsonl until it is full; validates them
measure.py masks FOLDER    times the masks of those answers, with the K3 tokenizer in that folder
"""

import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import jsonschema
import numpy as np

from deltafin_pipe import ChatOptions, Engine, Sampling
from deltafin_pipe.compute.grammar import GrammarProcessor
from deltafin_pipe.text import load_codec, with_schema

HERE = Path(__file__).parent
SCHEMAS = json.loads((HERE / "schemas.json").read_text())
LOG = HERE / "answers.jsonl"
EACH, MAX_NEW, SEQUENCES, K3_VOCABULARY = 10, 64, 32, 163_840


def logged():
    return [json.loads(line) for line in LOG.read_text().splitlines()] if LOG.exists() else []


def missing():
    """The schemas and seeds still to try. An answer that was cut off is replaced by a new one."""
    rows, wanted = logged(), []
    for name in SCHEMAS:
        own = [row for row in rows if row["schema"] == name]
        unused = sorted(set(range(len(own) + EACH)) - {row["seed"] for row in own})
        wanted += [(name, seed) for seed in unused[: EACH - sum(row["finished"] for row in own)]]
    return wanted


def answer(engine, name, seed):
    """The prompt does not show the schema, so that the grammar alone makes the answer valid."""
    question = {"role": "user", "content": f"Make up a {name}, as JSON."}
    ids = engine.encode([{"role": "system", "content": "Be brief."}, question])
    sampling = Sampling(temperature=1.5, seed=seed)
    result = engine.generate(ids, schema=SCHEMAS[name], sampling=sampling, max_new=MAX_NEW)
    finished = result.finish_reason == "stop"
    return {"schema": name, "seed": seed, "finished": finished, "text": result.text}


def is_valid(row):
    checker = jsonschema.Draft202012Validator
    validator = checker(SCHEMAS[row["schema"]], format_checker=checker.FORMAT_CHECKER)
    try:
        return validator.is_valid(json.loads(row["text"]))
    except ValueError:
        return False


def answers():
    settings = {"backend": "native", "memory": "5GB", "context": 128, "sequences": SEQUENCES}
    with Engine(**settings) as engine, ThreadPoolExecutor(SEQUENCES) as pool:
        while wanted := missing():
            for done in as_completed([pool.submit(answer, engine, *pair) for pair in wanted]):
                with LOG.open("a") as log:
                    print(json.dumps(done.result(), ensure_ascii=False), file=log)
    finished = [row for row in logged() if row["finished"]]
    invalid = [row for row in finished if not is_valid(row)]
    print(f"{len(finished) - len(invalid)} of {len(finished)} finished answers are valid")
    print("different answers:", len({(row["schema"], row["text"]) for row in finished}))
    print("cut off:", dict(Counter(row["schema"] for row in logged() if not row["finished"])))
    sys.exit(f"invalid: {invalid}" if invalid else 0)


def masks(folder):
    codec = load_codec(Path(folder), {"model_type": "kimi_k3"})
    logits = np.random.default_rng(0).standard_normal(K3_VOCABULARY, np.float32)
    began = time.perf_counter()
    GrammarProcessor(codec.grammar([], None, {})).apply(logits)
    print(f"first mask, with the tokenizer's build: {time.perf_counter() - began:.2f} s")
    times = {"thinking": [], "answer": []}
    thought = codec.encode("The user wants one example, so I will make one up.")
    for row in filter(lambda row: row["finished"], logged()):
        chat = with_schema(ChatOptions(), SCHEMAS[row["schema"]])
        grammar = GrammarProcessor(codec.grammar([], chat))
        rest = codec.encode("<|close|>think<|sep|><|open|>response<|sep|>", controls=True)
        rest += codec.encode(row["text"])
        rest += codec.encode("<|close|>response<|sep|><|close|>message<|sep|>", controls=True)
        for part, ids in (("thinking", thought), ("answer", rest)):
            for token in ids:
                began = time.perf_counter()
                grammar.apply(logits)
                grammar.accept(token)
                times[part].append(1000 * (time.perf_counter() - began))
    for part, ms in times.items():
        median, high, most = np.percentile(ms, [50, 99, 100])
        print(
            f"{part}: {len(ms):,} tokens, median {median:.2f} ms, 99% {high:.2f}, most {most:.1f}"
        )


if __name__ == "__main__":
    {"answers": answers, "masks": masks}[sys.argv[1]](*sys.argv[2:])
