from collections import Counter

from rlkit.core.state import Snapshot
from rlkit.rollout.order import SOLVED_PERIOD, DataOrder, SolvedPrompts


def take(order, count, solved=lambda prompt: False):
    draws = [order.draw() for _ in range(count)]
    order.commit([(draw, solved(draw.prompt)) for draw in draws])
    return [draw.prompt for draw in draws]


def test_each_epoch_holds_every_item_once_in_an_order_of_its_own():
    order = DataOrder([range(10)], seed=0)
    taken = take(order, 7) + take(order, 13)
    assert sorted(taken[:10]) == sorted(taken[10:]) == list(range(10))
    assert taken[:10] != taken[10:]
    assert take(DataOrder([range(10)], seed=0), 20) == taken != take(DataOrder([range(10)], seed=1), 20)


def test_draws_that_are_not_committed_come_again_after_a_rewind_and_after_a_resume():
    order, resumed = (DataOrder([range(10), range(10, 15)], seed=0) for _ in range(2))
    take(order, 4)
    provisional = [order.draw() for _ in range(20)]
    Snapshot.of({"order": order}).load_into({"order": resumed})
    order.rewind()
    assert [order.draw() for _ in range(20)] == provisional == [resumed.draw() for _ in range(20)]


def test_a_solved_prompt_is_drawn_once_in_a_period_until_it_is_failed_again():
    order = DataOrder([range(10)], 0, solved=SolvedPrompts([10]))
    take(order, 10, lambda prompt: prompt < 5)
    later = [take(order, 1, lambda prompt: prompt < 5)[0] for _ in range(5 * SOLVED_PERIOD + 5)]
    assert Counter(later) == {prompt: 1 if prompt < 5 else SOLVED_PERIOD for prompt in range(10)}
    for _ in range(10 * SOLVED_PERIOD):
        take(order, 1)
    assert not any(order.draw().solved for _ in range(30))


def test_when_everything_is_solved_everything_is_still_drawn():
    order = DataOrder([range(3)], 0, solved=SolvedPrompts([3]))
    take(order, 3, lambda _: True)
    assert Counter(take(order, 30, lambda _: True)) == {0: 10, 1: 10, 2: 10}
