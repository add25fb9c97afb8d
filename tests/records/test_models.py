"""The records remember a model, and say where its time goes."""

import contextlib
import dataclasses
import json
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.records import Database, Filter, diff, export_records, import_records, merge, prune, report
from tilewright.records.profile import Profile, ProfileStep
from tilewright.records.record import now
from tilewright.records.store.store import Store

UP = {"family": "linear", "m": 8, "n": 64, "k": 32, "dtype": "float32"}
DOWN = {**UP, "n": 32, "k": 64}
NORM = {
    "family": "group",
    "text": "add,native_layer_norm",
    "inputs": "float32[s0,32] float32[32]",
    "s0": [8],
    "dtype": "float32",
    "digest": "0123456789abcdef",
    "layouts": "01 0",
}
HOSTILE = '</title></svg><script>document.title = "run"</script>" onmouseover="x \x1b[2J'


def profile(name="org/Small-Encoder", **fields):
    steps = (
        ProfileStep(operator=UP, size=8, calls=10, seconds=1.0, modules=("layers.0.up", "layers.1.up")),
        ProfileStep(operator=DOWN, size=8, calls=4, seconds=1.0, modules=("encoder.layers.0.feed_forward.down",)),
        ProfileStep(operator=NORM, size=8, calls=1, seconds=1.0),
        ProfileStep(operator={**UP, "n": 7}, size=8, calls=1, seconds=0.5e-3),
        ProfileStep(
            operator="aten.embedding.default", calls=1, seconds=3.5e-3, reason="there is no kernel for it here"
        ),
    )
    defaults = {"name": name, "hardware": "Test CPU, avx2", "threads": 2, "created": now(), "steps": steps}
    return Profile(**{**defaults, **fields})


@pytest.fixture
def kernels(search):
    """torch takes 2 ms for each. UP takes 1 ms and is near the limit, DOWN 1 ms and is far from it, and NORM 3 ms."""

    def make(down=1.0, **fields):
        return [
            *search(operator=UP, flops=90_000_000, **fields),
            *search(down, operator=DOWN, flops=25_000_000, **fields),
            *search(3, operator=NORM, flops=0, **fields),
            *search(operator={**UP, "k": 99}, name="of no model", **fields),
        ]

    return make


@pytest.fixture
def encoder(save, kernels):
    return save("encoder.db", [*kernels(), profile(eager_seconds=0.04, tuned_seconds=0.025)])


def profiles(path):
    with Store(path) as store:
        return store.profiles()


def test_operators_are_sorted_by_what_is_left_to_win(encoder):
    with Database(encoder) as database:
        (model,) = database.models("small")
    assert [(part.description, part.calls, part.gain, part.reason) for part in model.parts] == [
        ("embedding", 1, None, "there is no kernel for it here"),
        ("linear 64→32, 8 rows", 4, 2, None),
        ("add + layer norm, 8×32", 1, pytest.approx(2 / 3), "torch is faster"),
        ("linear 32→64, 8 rows", 10, 2, None),
        ("linear 32→7, 8 rows", 1, None, "it is not tuned yet"),
    ]
    assert [part.left_to_win for part in model.parts] == pytest.approx([3.5e-3, 3e-3, 2e-3, 1e-3, 0.5e-3])
    assert [part.share for part in model.parts] == pytest.approx([0.175, 0.2, 0.1, 0.5, 0.025])
    assert (model.torch_seconds, model.seconds, model.gain) == pytest.approx((34e-3, 20e-3, 1.7))


def test_a_filter_hides_rows_and_keeps_their_shares(rows, encoder):
    (row,) = rows("best", "--db", encoder, "--model", "small", "--shape", "n=64")
    assert (row["operator"], row["share"], row["roofline"]) == (UP, pytest.approx(0.5), pytest.approx(0.9))
    assert len(rows("best", "--db", encoder, "--model", "small", "--threads", 2)) == 5
    assert len(rows("best", "--db", encoder, "--model", "small", "--limit", 2)) == 2


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_the_tables_fit_and_say_what_the_model_gained(cli, encoder, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    status, out, _ = cli("records", "best", "--db", encoder, "--model", "small")
    assert status == 0 and max(map(len, out.splitlines())) <= columns
    assert "34 ms in torch, 20 ms tuned, 1.70×" in out and "40 ms in torch, 25 ms tuned, 1.60×" in out
    assert "In torch (there is no kernel for it here): embedding" in out
    assert re.search(r"4 .*20\.0% +2\.00× +25% +3 ms", out)
    out = cli("records", "diff", encoder, encoder, "--model", "small")[1]
    assert "noise" in out and max(map(len, out.splitlines())) <= max(columns, 80)


def test_a_model_is_named_by_an_unambiguous_part(cli, save, kernels):
    db = save("t.db", [*kernels(), profile("bert"), profile("distilbert"), profile("Bert-large"), profile("vit")])
    with Database(db) as database:
        found = [database.models(part)[0].name for part in ("bert", "BERT", "DISTIL", "large")]
        assert found == ["bert", "bert", "distilbert", "Bert-large"]
        assert len(database.models()) == 4
        with pytest.raises(tw.InputError, match=r"several models' names .*: Bert-large, bert, distilbert$"):
            database.models("ber")
        with pytest.raises(tw.InputError, match="has vit only for Test CPU, avx2, 2 threads"):
            database.models("vit", Filter(threads=4))
    for command in (["best"], ["diff", db, db], ["report", "-o", db.with_suffix(".html")]):
        status, _, message = cli("records", *command, "--db", db, "--model", "gpt")
        assert status == 2 and "only: Bert-large, bert, distilbert, vit" in message
    assert not db.with_suffix(".html").exists()


def test_diff_shows_what_the_model_gained_though_one_side_never_knew_it(cli, save, kernels):
    old, new = save("old.db", kernels(run="a")), save("new.db", [*kernels(0.5, run="b"), profile()])
    found = [(each.part.description, each.part.calls, each.verdict) for each in diff(old, new, model="small")]
    assert found[0] == ("add + layer norm, 8×32", 1, "noise")
    assert sorted(found[1:]) == [("linear 32→64, 8 rows", 10, "noise"), ("linear 64→32, 8 rows", 4, "faster")]
    both = save("both.db", [*kernels(run="a"), *kernels(0.5, run="b"), profile()])
    for sides in ((old, new), ("a", "b", "--db", both)):
        out = cli("records", "diff", *sides, "--model", "small")[1]
        assert re.search(r"Old.* 20 ms tuned.*\nNew.* 18 ms tuned", out)
    assert cli("records", "diff", new, old, "--model", "small", "--fail-on-regression")[0] == 1


def test_diff_follows_a_model_whose_operators_changed(save, kernels, search):
    first, second = profile(steps=profile().steps[:1]), profile(steps=profile().steps[1:2])
    old, new = save("old.db", [*search(operator=UP), first]), save("new.db", [*search(operator=DOWN), second])
    assert {(each.verdict, each.part.calls) for each in diff(old, new, model="small")} == {
        ("removed", 10),
        ("added", 4),
    }


def test_an_old_database_is_only_changed_by_storing_a_model(cli, tmp_path, contents):
    old = Path(shutil.copy(Path(__file__).with_name("format_1") / "tuning.db", tmp_path))
    before, records = old.read_bytes(), contents(old)
    Store(old, write=True).close()
    old.chmod(0o444)
    report(old, tmp_path / "report.html")
    assert "there is no model in" in cli("records", "best", "--db", old, "--model", "x")[2]
    assert old.read_bytes() == before
    old.chmod(0o644)
    with Store(old, write=True) as store:
        store.add([stored := profile()])
    assert (profiles(old), contents(old)) == ([stored], records)


def test_the_newest_profile_wins_in_any_order(save, tmp_path):
    older, newer, other = profile(created=now().replace("2", "1", 1)), profile(tuned_seconds=1.0), profile(threads=4)
    a, b = save("a.db", [older, other]), save("b.db", [newer])
    for name, sources in {"ab.db": [a, b], "ba.db": [b, a]}.items():
        merge(sources, tmp_path / name)
        assert profiles(tmp_path / name) == [newer, other]


def test_profiles_survive_export_import_and_prune(encoder, save, db, tmp_path, contents):
    save(encoder.name, [profile("twin")])
    count = export_records(encoder, file := tmp_path / "all.jsonl")
    assert [json.loads(line)["id"] for line in file.open()] == [record.id for record in contents(encoder)]
    assert import_records(file, db) == count
    before = db.read_bytes()
    assert import_records(file, db) == 0 and db.read_bytes() == before
    assert prune(db, keep=0)
    assert profiles(db) == profiles(encoder) and len(profiles(db)) == 2


def test_two_models_of_one_record_both_travel(save, record, db, tmp_path):
    export_records(save("t.db", [record(), profile("a"), profile("b")]), tmp_path / "t.jsonl")
    assert import_records(tmp_path / "t.jsonl", db) == 1
    assert [each.name for each in profiles(db)] == ["a", "b"]


@pytest.mark.parametrize(("where", "kept"), [(Filter(stage="final"), 1), (Filter(name="of no model"), 0)])
def test_a_profile_goes_where_any_of_its_records_goes(encoder, tmp_path, where, kept):
    export_records(encoder, tmp_path / "all.jsonl")
    export_records(encoder, tmp_path / "some.jsonl", where)
    import_records(tmp_path / "all.jsonl", tmp_path / "a.db", where)
    import_records(tmp_path / "some.jsonl", tmp_path / "b.db")
    merge(encoder, tmp_path / "c.db", where)
    assert [len(profiles(tmp_path / name)) for name in ("a.db", "b.db", "c.db")] == [kept] * 3


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda model: "bert", "of the model must be an object"),
        (lambda model: {**model, "name": "edited"}, "does not match the model's id"),
        (lambda model: {**model, "name": ""}, "the model's name must be"),
        (lambda model: {**model, "steps": 3}, "the model's steps must be"),
        (lambda model: {**model, "steps": [{}]}, "'calls' of a model's step is missing"),
        (lambda model: {**model, "steps": [{**model["steps"][0], "calls": -1}]}, "step 1, calls must be"),
        (lambda model: {**model, "steps": [{**model["steps"][0], "seconds": float("nan")}]}, "seconds must be"),
        (lambda model: {**model, "steps": model["steps"] * 900}, "longer than 512 KiB"),
    ],
)
def test_a_bad_profile_names_its_line_and_changes_nothing(encoder, db, tmp_path, spoil, cause):
    export_records(encoder, file := tmp_path / "t.jsonl")
    line = json.loads(file.read_text().splitlines()[0])
    file.write_text(json.dumps({**line, "model": spoil(line["model"])}, separators=(",", ":")))
    with pytest.raises(tw.InputError, match=f"line 1: .*{cause}"):
        import_records(file, db)
    assert not db.exists()


def test_check_finds_an_altered_profile(encoder):
    with contextlib.closing(sqlite3.connect(encoder)) as connection, connection:
        connection.execute("""UPDATE model_profiles SET data = replace(data, '"calls":10', '"calls":11')""")
    (reason,) = [finding.reason for finding in tw.check_records(encoder) if finding.kind == "damaged"]
    assert "Small-Encoder" in reason


def test_the_report_opens_with_the_model(encoder, tmp_path):
    report(encoder, page := tmp_path / "report.html")
    whole = page.read_text()
    assert whole.index("Where the time goes: org/Small-Encoder") < whole.index("<svg") < whole.index("<table")
    assert "of no model" in whole and "add + layer norm" in whole and NORM["digest"] not in whole
    report(encoder, page, model="small")
    assert "of no model" not in page.read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
def test_the_picture_is_to_scale_and_names_stay_text(cli, save, kernels, tmp_path):
    from playwright.sync_api import sync_playwright

    *steps, last = profile().steps
    odd = dataclasses.replace(last, operator=HOSTILE, reason=HOSTILE, modules=(HOSTILE,))
    db = save("t.db", [*kernels(), profile(HOSTILE, steps=(*steps, odd))])
    assert "\x1b" not in cli("records", "best", "--db", db, "--model", "script")[1]
    report(db, tmp_path / "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        page = browser.new_context(offline=True).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        torch, tuned = (
            sum(block.evaluate("(rect) => rect.getBBox().width") for block in bar.locator("rect").all())
            for bar in page.locator(".bars > svg").all()
        )
        assert torch / tuned == pytest.approx(1.7, rel=0.01)
        assert (page.locator("script").count(), page.locator("[onmouseover]").count()) == (1, 0)
        page.get_by_role("button", name="Calls").click()
        assert page.locator(".parts tbody td:nth-child(2)").all_inner_texts() == ["1", "1", "1", "4", "10"]
        page.locator(".bars rect").first.click()
        assert page.locator(":target h2").inner_text() == "linear 32→64, 8 rows"
        browser.close()
