import numpy as np

from crl_core.inference.insertion import Insertion


def swap(pair, earlier, swaps):
    """The best order is the rising one, and the state counts the swaps that led here."""
    return swaps + 1, 10.0 * (pair[0] - pair[1])


def test_one_sweep_sorts_and_keeps_the_state_of_the_moves_that_were_made():
    order, swaps = Insertion(swap, least=1).sweep(np.array([3, 0, 2, 1]), 0, nodes=4)
    assert order.tolist() == [0, 1, 2, 3] and swaps == 4


def test_no_node_passes_a_hidden_variable_or_moves_for_too_little():
    assert Insertion(swap, least=1).sweep(np.array([2, 3, 1, 0]), 0, nodes=3)[0].tolist() == [2, 3, 0, 1]
    assert Insertion(swap, least=15).sweep(np.array([1, 0]), 0, nodes=2)[0].tolist() == [1, 0]


def test_a_node_that_has_lost_too_much_goes_no_further():
    def valley(pair, earlier, state):
        return state, {(1, 2): -5, (0, 2): 100}.get(tuple(pair), -100)

    for hopeless, best in ((10, [2, 0, 1]), (1, [0, 1, 2])):
        assert Insertion(valley, 1, hopeless, (-1,)).sweep(np.arange(3), None, nodes=3)[0].tolist() == best
