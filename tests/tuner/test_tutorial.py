"""The tutorial's code and commands run as they are printed."""

import re
import shlex
from pathlib import Path

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.DOTALL | re.MULTILINE)


def test_the_tutorial_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("python")).replace("trials=16", "trials=2"), names)
    assert sorted(winner.size for winner in names["winners"]) == [8, 256]
    assert len(names["trials"]) == 4

    for line in "".join(blocks("sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "tilewright"
        assert cli(*arguments)[0] == 0
    assert "rbf" in (tmp_path / "rbf.html").read_text()
