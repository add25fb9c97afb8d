"""The kernel cache remembers default schedules."""

import pytest

import tilewright as tw
from tilewright.ops import registry
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload
from tilewright.serving import guesses


@pytest.fixture
def guess(monkeypatch, tmp_path):
    """Return a function that asks for a default schedule, and tells whether it had to be guessed."""
    space, made = registry.space_of(Workload(tw.ops.linear(4, 32, 32), 4, detect(), 2)), []
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(guesses, "guess", lambda *_: made.append(None) or space.nearest({}))

    def was_guessed():
        made.clear()
        assert guesses.remembered_guess(space, False, []) == space.nearest({})
        return bool(made)

    yield was_guessed
    guesses._guesser.cache_clear()


@pytest.mark.parametrize("damage", [b"", b'{"threads": ', b"\xff\0", b"[]", b"{}", b'{"threads": [1]}'])
def test_a_damaged_guess_is_made_again(guess, tmp_path, damage):
    assert guess() and not guess()
    (path,) = tmp_path.glob("guess-*.json")
    path.write_bytes(damage)
    assert guess() and not guess()


def test_no_guess_outlives_a_change_to_the_cost_model(guess, tmp_path, monkeypatch):
    monkeypatch.setattr(guesses.prior, "__file__", str(tmp_path / "prior.py"))
    for source in ("one", "another"):
        (tmp_path / "candidates.py").write_text(source)
        guesses._guesser.cache_clear()
        assert guess()
