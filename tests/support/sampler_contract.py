"""What the sampler of every back end must do. A subclass gives `cluster`, and `folder` for the model that it holds."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from rlkit.core.protocols import Sampling
from tests.support import build, naive
from tests.support.build import wait
from tests.support.models import tiny

PROMPTS = [[0, 20, tiny.EOS, 21, 22], [0, 20, tiny.EOS, *range(30, 100)], [7]]  # the pad id is inside two of them


class SamplerContract:
    def sample(self, cluster, sampling, seeds=range(8), prompts=PROMPTS):
        return wait(cluster.generate([build.request(prompt, seeds) for prompt in prompts], sampling))

    @pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
    def test_logprobs_are_those_of_a_plain_forward_pass(self, cluster, folder, temperature):
        for prompt, group in zip(PROMPTS, self.sample(cluster, Sampling(30, temperature)), strict=True):
            rows = [naive.Row(prompt, completion.tokens.tolist()) for completion in group]
            for completion, expected in zip(group, naive.logprobs(tiny.load(folder), rows, temperature), strict=True):
                assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    @pytest.mark.parametrize("top_p", [1.0, 0.6])
    def test_it_samples_the_softmax_although_the_checkpoint_says_top_k_1(self, cluster, folder, top_p):
        (logprobs,) = naive.distributions(tiny.load(folder), [naive.Row(PROMPTS[0], [0])], 0.4)
        p = logprobs[0].detach().double().exp().numpy()
        p = np.array([share if p[p > share].sum() < top_p else 0 for share in p])
        p /= p.sum()
        (group,) = self.sample(cluster, Sampling(1, 0.4, top_p), range(600), PROMPTS[:1])
        tokens = [int(completion.tokens[0]) for completion in group]
        assert [completion.logprobs[0] for completion in group] == pytest.approx(np.log(p[tokens]), abs=1e-4)
        frequencies = np.bincount(tokens, minlength=len(p)) / 600
        order = np.argsort(p)
        assert np.abs(np.cumsum((frequencies - p)[order])).max() < 1.63 / 600**0.5  # Kolmogorov's test at 1%
        assert p.max() < 0.7  # or top_k = 1 would pass too

    def test_temperature_0_is_greedy(self, cluster, folder):
        ((completion,),) = self.sample(cluster, Sampling(10, 0.0), [0], PROMPTS[:1])
        (logprobs,) = naive.distributions(tiny.load(folder), [naive.Row(PROMPTS[0], completion.tokens.tolist())], 1.0)
        assert completion.tokens.tolist() == logprobs.argmax(-1).tolist()

    def test_a_seed_repeats_in_any_batch_and_neighbouring_seeds_differ(self, cluster):
        together = [tuple(each.tokens) for each in self.sample(cluster, Sampling(12, 1.0), [1, 2, 3, 4])[0]]
        ((alone,),) = self.sample(cluster, Sampling(12, 1.0), [3], PROMPTS[:1])
        assert tuple(alone.tokens) == together[2]
        assert len(set(together)) == 4

    def test_either_stop_id_ends_a_reply_and_is_kept_and_none_is_forced(self, cluster):
        (group,) = self.sample(cluster, Sampling(60, 1.5), range(60), PROMPTS[:1])
        for completion in group:
            stops = np.isin(completion.tokens, [tiny.EOS, tiny.END])
            assert not stops[:-1].any() and completion.stopped == stops[-1]
            assert completion.stopped or len(completion.tokens) == 60
        assert {int(each.tokens[-1]) for each in group if each.stopped} == {tiny.EOS, tiny.END}
        assert not all(each.stopped for each in group)

        seed, ended = next((seed, each) for seed, each in enumerate(group) if each.stopped and len(each.tokens) > 1)
        for limit, stopped in ((len(ended.tokens), True), (len(ended.tokens) - 1, False)):
            ((again,),) = self.sample(cluster, Sampling(limit, 1.5), [seed], PROMPTS[:1])
            assert (again.tokens.tolist(), again.stopped) == (ended.tokens[:limit].tolist(), stopped)

    def test_each_reply_is_reported_as_it_ends_and_a_cancelled_call_aborts_the_rest(self, cluster):
        (whole,) = self.sample(cluster, Sampling(60, 1.5), range(24), PROMPTS[:1])
        ended, aborted = {}, []

        async def until_the_first():
            def note(place, completion):
                ended[place] = completion.tokens.tolist()
                if not call.cancelling():
                    call.cancel()

            request = replace(build.request(PROMPTS[0], range(24)), on_reply=note, on_abort=aborted.append)
            await asyncio.wait([call := asyncio.create_task(cluster.generate([request], Sampling(60, 1.5)))])

        wait(until_the_first())
        assert ended and ended == {place: whole[place].tokens.tolist() for place in ended}
        assert aborted and sum(aborted) + sum(map(len, ended.values())) < sum(len(each.tokens) for each in whole)

    def test_after_a_large_update_a_cached_prompt_is_sampled_with_the_new_weights(self, cluster, folder, tmp_path):
        prompt = PROMPTS[1]
        (group,) = self.sample(cluster, Sampling(6, 1.0), prompts=[prompt])
        traces = [build.trace(i, prompt, each.tokens, each.logprobs) for i, each in enumerate(group)]
        wait(cluster.update(*build.updates(cluster, [traces], "trainer.minibatches=1", "trainer.lr=0.05")))
        wait(cluster.sync_weights())
        wait(cluster.save(tmp_path, weights_only=True))

        (group,) = self.sample(cluster, Sampling(6, 1.0), prompts=[prompt])
        rows = [naive.Row(prompt, completion.tokens.tolist()) for completion in group]
        found = np.concatenate([completion.logprobs for completion in group])
        new, old = (
            np.concatenate([x.detach() for x in naive.logprobs(tiny.load(f), rows)]) for f in (tmp_path, folder)
        )
        assert found == pytest.approx(new, abs=2e-4)
        assert np.abs(found - old).mean() > 0.5
