import numpy as np

from deltafin_pipe.router.guesses import GuessPolicy

RANKED = np.array([[5, 2, 7, 1]])


def taught(gap):
    """Rank 0 is always right, rank 1 three times in four, rank 2 every other time."""
    policy = GuessPolicy(4, 8)
    for step in range(400):
        right = {5} | ({2} if step % 4 else set()) | ({7} if step % 2 else set())
        policy.saw_outcome(RANKED[0].tolist(), right)
        policy.saw_gap("decode", gap)
    return policy


def choose(policy, cached=()):
    return policy.choose(RANKED, 1, "decode", 100, cached.__contains__, read_seconds=1.0)


def test_idle_drives_fetch_every_fair_guess_but_no_hopeless_one():
    assert choose(taught(gap=10)) == [105, 102, 107]


def test_busy_drives_fetch_only_what_is_nearly_certain():
    assert choose(taught(gap=0.1)) == [105]
    assert choose(taught(gap=0.1), cached={105}) == []


def test_it_backs_off_when_nothing_is_worth_fetching_and_comes_back():
    policy = taught(gap=10)
    wanted = [policy.wants_prediction("decode") for _ in range(200)]
    assert all(wanted[:30]) and 0 < sum(wanted[40:]) <= 20
    choose(policy)
    assert policy.wants_prediction("decode")


def test_a_prefill_reads_ahead_what_many_rows_agree_on():
    ranked = np.array([[3, 4, 5, 6]] * 63 + [[3, 4, 5, 0]])
    slabs = GuessPolicy(4, 8).choose(ranked, 64, "prefill", 0, lambda slab: False, 1.0)
    assert sorted(slabs) == [3, 4, 5, 6]
