from itertools import zip_longest

import numpy as np
import pytest

from rlkit.model.packing import pack, packed_batches, padded_batches, share_out


def random_sequences(seed):
    rng = np.random.default_rng(seed)
    return [rng.choice([1, 256, 70000], size=rng.integers(1, 12)).astype(np.int32) for _ in range(rng.integers(1, 30))]


def prefixes(sequences):
    return {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_prefix_once_and_a_node_sees_only_its_path(seed):
    sequences = random_sequences(seed)
    tree = pack(sequences)
    assert len(tree.tokens) == len(prefixes(sequences))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for depth, node in enumerate(path):
            assert [j for j in range(node + 1) if node < tree.ends[j]] == path[: depth + 1].tolist()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("budget", [1, 9, 40])
def test_batches_cover_everything_once_within_the_budget(seed, budget):
    sequences = random_sequences(seed)
    costs = {packed_batches: lambda own: len(prefixes(own)), padded_batches: lambda own: len(own) * max(map(len, own))}
    for split, cost in costs.items():
        batches = split(sequences, budget)
        assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
        assert all(len(batch) == 1 or cost([sequences[index] for index in batch]) <= budget for batch in batches)


def two_groups():
    return [np.array([prompt] * 20 + [10 + sample] * 5, dtype=np.int32) for prompt in (1, 2) for sample in range(8)]


def test_a_cut_falls_between_groups_where_it_can():
    assert packed_batches(two_groups(), 95) == [list(range(8)), list(range(8, 16))]


def test_ranks_get_equal_shares_of_whole_groups():
    assert sorted(share_out(two_groups(), 2, 4096, 0)) == [[list(range(8))], [list(range(8, 16))]]
    assert sorted(map(len, share_out(two_groups()[:1], 3, 4096, 0))) == [0, 0, 1]
    assert share_out([], 2, 4096, 0) == [[], []]


def test_ranks_get_equal_cost_where_attention_makes_a_long_sequence_dearer():
    sequences = [np.full(length, token, np.int32) for token, length in enumerate([600, *[100] * 18])]
    assert sorted(len(batch) for (batch,) in share_out(sequences, 2, 4096, 0)) == [7, 12]
    # 600 x (1 + 300 / 100) = 2,400 for the long one, and 150 for each short one.
    assert sorted(len(batch) for (batch,) in share_out(sequences, 2, 4096, 0.01)) == [2, 17]


@pytest.mark.parametrize("seed", range(3))
def test_ranks_in_lockstep_are_busy_on_long_tailed_replies(seed):
    """An update of Qwen3-4B on 8 ranks: 32 groups of 16, with up to 8,192 tokens a reply."""
    rng, attention = np.random.default_rng(seed), 8e-5
    prompts = [rng.integers(1000, size=200) for _ in range(32)]
    lengths = rng.lognormal(7.2, 0.9, (32, 16)).clip(16, 8192).astype(int)
    replies = [[np.full(size, 1000 + number) for number, size in enumerate(own)] for own in lengths]
    sequences = [np.int32([*prompt, *reply]) for prompt, own in zip(prompts, replies, strict=True) for reply in own]
    shares = share_out(sequences, 8, 10240, attention)
    assert sorted(index for own in shares for batch in own for index in batch) == list(range(512))
    trees = [[pack([sequences[index] for index in batch]) for batch in own] for own in shares]
    assert max(len(tree.tokens) for own in trees for tree in own) <= 10240
    costs = [[(1 + attention * tree.positions).sum() for tree in own] for own in trees]
    waited = sum(map(max, zip_longest(*costs, fillvalue=0)))
    assert sum(map(sum, costs)) / (8 * waited) > 0.93
