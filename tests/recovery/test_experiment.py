from rlkit.recovery.experiment import differences


def test_a_rewards_time_limit_and_threads_are_no_part_of_the_experiment():
    old = {"task.rewards": {"judge": {"threads": 0, "scale": 5}}}
    assert differences(old, {"task.rewards": {"judge": {"timeout": 9, "scale": 5}}}) == {}
    assert list(differences(old, {"task.rewards": {"judge": {"threads": 0, "scale": 6}}})) == ["task.rewards"]
