from rlkit.records.checkpoint.experiment import differences


def test_a_rewards_time_limit_and_threads_are_no_part_of_the_experiment():
    old = {"task.rewards": {"judge": {"threads": 0, "scale": 5}}}
    assert differences(old, {"task.rewards": {"judge": {"timeout": 9, "scale": 5}}}) == {}
    assert list(differences(old, {"task.rewards": {"judge": {"threads": 0, "scale": 6}}})) == ["task.rewards"]


def test_a_model_that_is_added_is_a_change_and_a_key_of_another_release_is_none():
    new = {"models.reference.path": {"content": "1", "given": "other"}, "task.new_key": 1}
    assert differences({}, new) == {"models.reference.path": "models.reference.path: was added"}
