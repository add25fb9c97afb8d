import pytest
from random_graphs import compare


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_graphs_match_eager(kernel_of, first):
    for seed in range(first, first + 20):
        compare(seed, kernel_of)
