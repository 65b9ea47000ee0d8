import json
import subprocess
import sys
import threading

import numpy as np
import pytest

import deltafin_pipe
from deltafin_pipe import Drive, Engine, InputError, Sampling
from deltafin_pipe.compute.cluster import lockstep
from deltafin_pipe.engine.engine import core_of
from support.faults import copies


@pytest.fixture(scope="module")
def engine(small_k3):
    with Engine(small_k3, context=200) as engine:
        yield engine


def test_the_public_names_import_and_a_reader_stays_light():
    assert all(getattr(deltafin_pipe, name).__name__ == name for name in deltafin_pipe.__all__)
    assert [name for name in dir(deltafin_pipe) if name[0] != "_"] == deltafin_pipe.__all__
    assert not any(issubclass(getattr(deltafin_pipe, n), tuple) for n in deltafin_pipe.__all__)
    probe = "import sys, deltafin_pipe.{}; print([m for m in {} if m in sys.modules])"
    for module, heavy in [
        ("readers.process", ("numpy", "mlx")),
        ("router.process", ("mlx",)),
        ("cli.run", ("mlx",)),
    ]:
        code = probe.format(module, heavy)
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_streamed_pieces_join_to_the_result(engine):
    whole = engine.generate("héllo 日本", max_new=40, ignore_eos=True)
    pieces = list(engine.stream("héllo 日本", max_new=40, ignore_eos=True))
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [piece.token for piece in pieces if piece.token is not None] == whole.ids


def test_a_stop_string_ends_the_text_and_the_digest(engine):
    whole = engine.generate("abc", max_new=60, ignore_eos=True)
    stop = next(c for c in whole.text[5:] if c != "\ufffd" and c not in whole.text[:5])
    cut = engine.generate("abc", max_new=60, ignore_eos=True, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    same_length = engine.generate("abc", max_new=len(cut.ids), ignore_eos=True)
    assert cut.logits_sha256 == same_length.logits_sha256


def test_it_stops_at_the_models_stop_id(engine, small_k3, tmp_path):
    ids = engine.generate([1, 2, 3], max_new=5, ignore_eos=True).ids
    (model,) = copies(small_k3, tmp_path, 1)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids[3]]}))
    with Engine(model) as other:
        result = other.generate([1, 2, 3], max_new=50)
    assert (result.ids, result.finish_reason) == (ids[: ids.index(ids[3]) + 1], "stop")


def test_a_seed_repeats_a_sample(engine):
    def sample(seed):
        sampling = Sampling(temperature=1.5, seed=seed)
        return engine.generate([5], max_new=16, sampling=sampling, ignore_eos=True).ids

    assert sample(1) == sample(1) != sample(2)
    assert sample(None) != sample(None)


def test_the_reply_ends_where_the_context_does(engine):
    result = engine.generate([1] * 195, max_new=32000, ignore_eos=True)
    assert (len(result.ids), result.finish_reason) == (5, "length")


def test_progress_reaches_the_end(engine):
    seen = []
    engine.generate([1, 2, 3], max_new=1, progress=lambda *report: seen.append(report))
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1] and len(seen) == 5


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([512], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([1.5], {}, "must be text, token ids or chat"),
        ([1] * 200, {}, "200 tokens"),
        (b"hi", {}, "bytes"),
        ([1], {"sampling": {"temperature": 1}}, "Sampling"),
        ("a", {"chat": True}, "ChatOptions"),
        ([1], {"max_new": -1}, "max_new"),
        ([1], {"logprobs": -1}, "logprobs"),
    ],
)
def test_a_bad_request_leaves_the_engine_well(engine, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        engine.generate(prompt, **options)
    assert len(engine.generate([1], max_new=2, ignore_eos=True, stop=None).ids) == 2


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("readers", lambda model: Drive(model, readers=2.5)),
        ("limit", lambda model: Drive(model, limit="200MB/s")),
        ("read_size", lambda model: Drive(model, read_size=1e6)),
        ("sequences", lambda model: Engine(model, sequences=None)),
        ("read_deadline", lambda model: Engine(model, read_deadline=None)),
        ("prompt_tokens", lambda model: Engine(model).load(-5)),
        ("max_new", lambda model: Engine(model).load(5, -1)),
    ],
)
def test_a_bad_setting_is_named_before_anything_starts(small_k3, name, call):
    with pytest.raises(InputError, match=name):
        call(small_k3)


def test_counts_of_any_integer_type_reach_the_other_ranks(engine):
    counts = {"max_new": np.int64(2), "prompt_logprobs": True, "record_routes": 1}
    with engine.stream([1, 2], ignore_eos=True, **counts) as generation:
        assert len(generation.result().ids) == 2
    shared = lockstep._decode(lockstep._encode(generation._submit))
    assert (shared.max_new, shared.prompt_logprobs, shared.record_routes) == (2, 1, True)


def test_a_thread_may_cancel_and_take_the_result_while_another_reads(engine):
    generation, results = engine.stream([1], max_new=190, ignore_eos=True), []
    readers = [
        threading.Thread(target=lambda: results.append(generation.result()), daemon=True)
        for _ in range(3)
    ]
    for reader in readers:
        reader.start()
    generation.cancel()
    for reader in readers:
        reader.join(30)
    assert [result.ids for result in results] == [generation.result().ids] * 3


def test_a_stream_that_is_dropped_does_not_hold_up_the_next(small_k3):
    with Engine(small_k3) as engine:
        for _ in engine.stream([1], max_new=1000, ignore_eos=True):
            break
        engine.generate([1], max_new=1)
        uses = core_of(engine).running[0].take_usage().total()
    assert uses < 900 * 4 * 4
