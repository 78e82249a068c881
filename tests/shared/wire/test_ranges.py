import random

from mixres_shared.wire import ranges


def test_edges_behave_as_the_sets_that_they_stand_for():
    generator = random.Random(0)
    for _ in range(200):
        first, second = ({number for number in range(12) if generator.random() < 0.6} for _ in range(2))
        left = ranges.difference(ranges.edges_of(first), ranges.edges_of(second))
        assert {number for number in range(14) if ranges.contains(left, number)} == first - second
        assert (left, ranges.count(left)) == (ranges.edges_of(first - second), len(first - second))
