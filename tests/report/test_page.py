"""The report, in a real browser."""

import json
import re

import pytest
import torch
from playwright.sync_api import expect

import npu_probe
from npu_probe.report import parts
from tests.report.support import AWKWARD, dump, invoke, model_of, report
from tests.support import only

RED_PIXELS = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height), found = [];
    for (let at = 0; at < data.length; at += 4)
        if (data[at] > 180 && data[at + 1] < 60 && data[at + 3] > 200)
            found.push([(at / 4) % canvas.width, Math.floor(at / 4 / canvas.width)]);
    return found;
}"""


def wrong_in_column_5(x):
    return torch.tanh(x) + (torch.arange(8) == 5)


@pytest.mark.slow
def test_the_demo_opens_at_its_culprit_and_can_be_explored(tmp_path, visit):
    assert str(tmp_path / "report.html") in invoke("demo", "-o", tmp_path).output
    for side, dtype in (("target", "bfloat16"), ("reference", "float32")):
        assert only(npu_probe.load(tmp_path / side), "Linear", module="head", phase="forward").outputs[0].dtype == dtype
    page = visit(tmp_path / "report.html")
    title, picked = page.locator("#call h2"), page.locator(".row[aria-selected=true]")
    culprit = "blocks.2.mlp.1:aten.mul.Tensor:forward"
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"diverged.*blocks\.2\.mlp\.1.*aten\.gelu", re.S))
    expect(title).to_have_text(culprit)
    page.locator("#verdict a").click()
    expect(picked).to_be_in_viewport()
    expect(page.locator("#call")).to_contain_text(re.compile(r"torch\.sigmoid.*model\.py:\d+.*other=1\.702", re.S))
    expect(page.locator("#legend")).to_contain_text("rounding")

    page.locator(".links", has_text="Read by").locator("a", has_text="sigmoid").click()
    expect(picked).to_contain_text("sigmoid")
    page.locator(".links", has_text="Made by").locator("a").first.click()
    expect(title).to_have_text(culprit)

    page.fill("#search", "GELU blocks.3 backward")
    expect(page.locator("#count")).to_contain_text("2 of")
    page.locator(".row", has_text="gelu_backward").click()
    page.keyboard.press("ArrowDown")
    expect(title).to_have_text("blocks.3.mlp.1:GELU:backward")

    plot = page.locator("#plot")
    x, y = sorted(plot.evaluate(RED_PIXELS))[20]  # the fault shows again in backward
    plot.click(position={"x": x, "y": y})
    expect(title).to_have_text(culprit)
    expect(page.locator("#count")).to_contain_text("without the selected one")
    page.fill("#search", "")
    expect(picked).to_be_in_viewport()
    plot.drag_to(plot, source_position={"x": x - 40, "y": 60}, target_position={"x": x + 40, "y": 60})
    assert sorted(plot.evaluate(RED_PIXELS))[20][0] > x + 100
    expect(page.locator("#unzoom")).to_be_visible()


@pytest.mark.slow
def test_names_stay_text_and_a_culprit_is_always_drawn(tmp_path, visit, monkeypatch):
    monkeypatch.setattr(parts, "MOST_PICTURES", 0)  # a culprit gets its pictures all the same
    names = AWKWARD[1], AWKWARD[0], *AWKWARD[2:]
    target = dump(tmp_path / "<i>", model_of(wrong_in_column_5, names), task="tensor", level="L0")
    reference = dump(tmp_path / "b", model_of(names=names), task="tensor", level="L0")
    page = visit(report(tmp_path, target, reference))
    for place in ("h1", "#call h2", "#tree"):
        expect(page.locator(place)).to_contain_text(AWKWARD[0])
    assert AWKWARD[0] in page.title() and str(target) in page.inner_text("footer")
    assert all(name in page.inner_text("#tree") for name in AWKWARD) and not page.locator("img, r, footer i").count()
    expect(page.locator("canvas.histogram")).to_have_count(2)
    expect(page.locator(".where")).to_contain_text("dim 1: 5 of 8")
    expect(page.locator("#call")).to_contain_text("87.5% equal")
    expect(page.locator("#verdict")).to_contain_text("Only culprits")


@pytest.mark.slow
def test_one_dump_shows_its_norms_and_where_nan_begins(tmp_path, visit):
    page = visit(report(tmp_path, dump(tmp_path / "bad", model_of(torch.log), task="tensor")))
    expect(page.locator("h1")).to_contain_text("NaN or Inf begins in middle")
    expect(page.locator("#call h2")).to_contain_text("aten.log")
    expect(page.locator("#call")).to_contain_text("Where it is NaN")
    page.check("#only-marked")
    expect(page.locator("#count")).to_contain_text(" of ")

    page = visit(report(tmp_path, dump(tmp_path / "good", model_of(), seeds=(0, 1))))
    expect(page.locator("h1")).to_contain_text("nothing else was judged")
    expect(page.locator("#plot-title")).to_contain_text("Norms")
    page.fill("#search", "aten.tanh.default forward")
    page.locator(".row", has_text="aten.tanh").click()
    before = page.inner_text("#call")
    page.select_option("#part", label="step 1, rank 0")
    expect(page.locator("#call")).not_to_have_text(before, use_inner_text=True)
    expect(page.locator("#call h2")).to_contain_text("aten.tanh")


@pytest.mark.slow
def test_what_was_not_checked_or_not_shown_is_said(tmp_path, visit, monkeypatch):
    monkeypatch.setattr(parts, "MOST_RECORDS", 1)
    reference = dump(tmp_path / "reference", model_of(), seeds=(0, 1, 2, 3))
    page = visit(report(tmp_path, dump(tmp_path / "late", model_of(), seeds=(0, 1, 7, 8)), reference))
    expect(page.locator("#verdict")).to_contain_text("shows 2 of 4 steps")
    expect(page.locator("#part option:checked")).to_contain_text("step 2")
    page = visit(report(tmp_path, dump(tmp_path / "structure", model_of(), task="structure"), reference))
    expect(page.locator("#verdict")).to_contain_text(re.compile("inconclusive.*only structure", re.S))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_step_of_100_000_records_stays_small_and_lazy(tmp_path, visit):
    (file,) = dump(tmp_path / "large", model_of(), level="L1").glob("rank0/records/*.jsonl")
    *lines, end = file.read_text().splitlines()
    call = next(line for line in map(json.loads, lines) if line.get("op") == "aten.tanh.default")
    lines += [json.dumps(call | {"id": 10**6 + n, "module": f"layers.{n % 50}"}) for n in range(100_000)]
    file.write_text("\n".join([*lines, end, ""]))
    written = report(tmp_path, tmp_path / "large")
    assert written.stat().st_size < 3e6
    page = visit(written)
    page.fill("#search", "layers.")
    expect(page.locator("#count")).to_contain_text("100,000 of")
    page.locator("#tree").evaluate("tree => tree.scrollTop = tree.scrollHeight")
    page.locator(".row[title^='layers.49:aten.tanh.default:forward#1999']").click()
    expect(page.locator("#call h2")).to_contain_text("#1999")
    assert page.locator("*").count() < 1000


def test_bad_input_leaves_an_older_report_alone(tmp_path):
    run, output = dump(tmp_path / "run", model_of()), tmp_path / "report.html"
    output.write_text("older")
    cases = {"needs a REFERENCE": ["--exact"], "no step 3": ["--steps", 3], "does not exist": [tmp_path / "absent"]}
    for message, arguments in cases.items():
        done = invoke("report", run, *arguments, "-o", output)
        assert done.exit_code == 2 and message in done.output
    assert "Is a directory" in invoke("report", run, "-o", tmp_path).output
    assert output.read_text() == "older" and sorted(tmp_path.iterdir()) == [output, run]
