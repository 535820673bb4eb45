"""The report of a monitored run, in a real browser."""

import functools
import json
import re
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from npu_probe.report import monitored as page_data
from npu_probe.report import trends
from tests.distributed.conftest import launch
from tests.monitoring.training import loss_of, metrics, mlp, monitored, train
from tests.report.support import AWKWARD, invoke, report
from tests.support import needs_fsdp_mean

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("trends"),
    pytest.mark.filterwarnings("ignore::npu_probe.ProbeWarning"),
]
SPIKE, DIP, ABSENT, NAN = 23, 31, 42, 57

# The middle of the tile that holds a row and a position, and its colour.
TILE = """([name, position]) => {
    const band = map.band(map.rows.indexOf(sheets[0].names.indexOf(name)));
    const [x, y] = [map.x(position), Chart.TOP + (band + 0.5) * map.bandHeight];
    const [red, green, blue] = map.canvas.getContext("2d").getImageData(x, y, 1, 1).data;
    return {position: {x, y}, colour: [red, green, blue]};
}"""


def run_of(folder, model=None, steps=3, tamper=None, clip=None, **options):
    model = mlp() if model is None else model
    loop = functools.partial(train, steps=steps, tamper=tamper and functools.partial(tamper, model), clip=clip)
    return monitored(folder, model, torch.optim.AdamW(model.parameters(), lr=1e-3), loop, **options)


def faults(model, step):
    if step == SPIKE:
        model[2].weight.grad *= 1e3
    elif step == DIP:
        model[0].weight.grad *= 1e-3
    elif step == ABSENT or step < 8:
        model[4].weight.grad = None
    elif step == NAN:
        model[0].bias.grad[3] = torch.nan


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return run_of(tmp_path_factory.mktemp("faulty"), steps=60, tamper=faults, quantities="grad,param,update")


def hover(page, name, position):
    page.locator("#map").hover(position=page.evaluate(TILE, [name, position])["position"])
    return page.locator("#tip")


def colour(page, name, position):
    return tuple(page.evaluate(TILE, [name, position])["colour"])


def shown(page, figure, side=1):
    row = page.locator("#picked tr").filter(has=page.get_by_text(figure, exact=True))
    return float(row.locator("td").nth(side).inner_text())


def test_it_opens_at_the_first_alert_and_can_be_explored(tmp_path, faulty, visit):
    page = visit(report(tmp_path, faulty.path))
    title = page.locator("#picked h2")
    expect(page.locator("h1")).to_have_text(f"The first alert is in 2.weight (step {SPIKE}, rank 0)")
    expect(page.locator("#verdict")).to_contain_text(faulty.alerts[0].detail)
    expect(page.locator("#verdict")).to_contain_text(f"The first on this page is in step {NAN}.")
    expect(title).to_have_text(f"2.weight:grad, step {SPIKE}")
    value = metrics(faulty, SPIKE)["2.weight:grad"].outputs[0]
    for figure in ("norm", "min", "max", "mean"):
        assert shown(page, figure) == pytest.approx(getattr(value, figure), rel=1e-3)
    whole = torch.tensor([r.outputs[0].norm for r in faulty.records(step=5) if r.op == "grad"]).norm().item()
    page.locator("#whole").hover(position={"x": page.evaluate("whole.x(5)"), "y": 12})
    assert float(page.locator("#tip").inner_text().split()[-1]) == pytest.approx(whole, rel=1e-3)

    page.locator("#filter").fill("WEIGHT 4.")
    expect(page.locator("#count")).to_have_text("1 of 6 rows")
    page.locator("#filter").fill("no such name")
    expect(page.locator("#count")).to_have_text("0 of 6 rows")
    page.locator("[data-link]", has_text="0.bias:grad").click()
    expect(title).to_have_text(f"0.bias:grad, step {NAN}")
    expect(page.locator("#count")).to_have_text("6 of 6 rows")

    page.locator("#map").click(position=page.evaluate(TILE, ["4.bias", 10])["position"], modifiers=["Shift"])
    expect(page.locator("#lines-key")).to_contain_text(re.compile(r"0\.bias.*4\.bias"))
    page.keyboard.press("ArrowLeft")
    page.locator("#quantity").select_option("update")
    expect(title).to_have_text("4.bias:update, step 9")
    counts = metrics(faulty, 9)["4.bias:update"].returned["histogram"]
    assert page.evaluate("sheets[0].histogram(5, 9)") == pytest.approx([count / 3 for count in counts], abs=0.01)
    expect(page.locator("#picked canvas")).to_be_visible()


@pytest.mark.parametrize("buckets", [6, 60])
def test_one_odd_step_stands_out_and_can_be_read(tmp_path, faulty, visit, monkeypatch, buckets):
    monkeypatch.setattr(trends, "MOST_BUCKETS", buckets)
    page = visit(report(tmp_path, faulty.path))
    odd = {SPIKE: "2.weight", DIP: "0.weight", ABSENT: "4.weight", NAN: "0.bias"}
    spike, dip, absent, nan = (colour(page, name, step) for step, name in odd.items())
    assert spike[0] > 3 * spike[2]
    assert dip[2] > 3 * dip[0]
    assert max(nan) < 60 < min(absent) < 200 < min(colour(page, "2.weight", 15))
    assert colour(page, "4.weight", 2) == absent  # its gradient starts late
    for step, name in odd.items():
        expect(hover(page, name, step)).to_contain_text(re.compile(rf"{name}.*step {step}\b|first {step}\b", re.S))
    norm = metrics(faulty, DIP)["0.weight:grad"].outputs[0].norm
    lowest = re.search(r"norm (\S+)", hover(page, "0.weight", DIP).inner_text())
    assert float(lowest[1]) == pytest.approx(norm, rel=1e-3)
    page.locator("#colouring").select_option("size")
    assert len({colour(page, name, step) for step, name in odd.items()} - {spike, dip}) == 4


def test_steps_zoom_in_and_the_first_alert_is_still_named(tmp_path, faulty, visit, monkeypatch):
    monkeypatch.setattr(page_data, "MOST_ALERTS", 1)
    page = visit(report(tmp_path, faulty.path, "--steps", "30-35"))
    expect(page.locator("#verdict")).to_contain_text(
        re.compile("step 23.*not on this page.*1 of 2 alerts.*6 of 60", re.S)
    )
    expect(hover(page, "0.weight", 1)).to_contain_text(f"step {DIP}")
    assert "There is no step 99" in invoke("report", faulty.path, "--steps", "99", "-o", tmp_path / "x.html").output


def test_a_row_among_hundreds_is_not_lost(tmp_path, visit):
    def tamper(model, step):
        for each in model.extra[1:]:
            each.grad = torch.ones(2)
        model.extra[333].grad.fill_(1e3 if step == 2 else 1)

    model = nn.Linear(7, 3)
    model.extra = nn.ParameterList(torch.ones(2) for _ in range(600))
    page = visit(report(tmp_path, run_of(tmp_path / "run", model, 5, tamper, quantities="grad,param").path))
    expect(page.locator("#count")).to_contain_text("602 of 602 rows; a band")
    expect(hover(page, "extra.333", 2)).to_contain_text(re.compile("extra.333.*1000 times", re.S))
    page.locator("#filter").fill("extra.0")
    expect(hover(page, "extra.0", 2)).to_contain_text("absent")  # it never has a gradient


def test_clipping_does_not_hide_a_spike_or_move_a_nan(tmp_path, visit):
    run = run_of(tmp_path / "run", steps=NAN + 1, tamper=faults, clip=0.1, alerts=[])
    page = visit(report(tmp_path, run.path))
    expect(page.locator("h1")).to_contain_text(f"NaN or Inf in 0.bias:grad (step {NAN}")
    expect(page.locator("#verdict")).to_contain_text("switched off: nonfinite, spike, vanished")
    expect(page.locator("#whole-key")).to_contain_text(re.compile("before clipping.*after clipping"))
    hover(page, "2.weight", SPIKE)
    page.mouse.down()
    page.mouse.up()
    assert shown(page, "norm") <= 0.1 < 10 < shown(page, "norm_before_clipping")


def test_a_skipped_step_is_no_fault(tmp_path, visit):
    def scaled(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (torch.inf if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()

    run = monitored(tmp_path / "run", model := mlp(), torch.optim.Adam(model.parameters()), scaled, modules="2")
    page = visit(report(tmp_path, run.path))
    expect(page.locator("#verdict")).to_contain_text(re.compile("quiet.*loss scaler skipped.*step 2", re.S))
    expect(hover(page, "0.weight", 2)).to_contain_text("overflow under loss scaling; update skipped")
    overflow = colour(page, "0.weight", 2)
    page.locator("#quantity").select_option("param")
    expect(page.locator("#map-key")).to_contain_text("update skipped")
    assert len({overflow, colour(page, "0.weight", 2), colour(page, "0.weight", 3)}) == 3
    page.locator("#quantity").select_option("activation")
    expect(page.locator("#picked h2")).to_have_text("2:activation, step 0")


@pytest.mark.parametrize(
    ("options", "cut", "words"),
    [
        ({}, False, "quiet.*in 3 recorded"),
        ({"alerts": "nonfinite"}, False, "inconclusive.*switched off: spike, vanished"),
        ({}, True, "inconclusive.*The dump is incomplete"),
        ({"steps": 0}, False, "inconclusive.*No metric was recorded"),
    ],
)
def test_no_alert_is_a_pass_only_if_all_was_checked(tmp_path, visit, options, cut, words):
    run = run_of(tmp_path / "run", **options)
    if cut:
        (segment,) = run.path.glob("*/records/*")
        segment.write_bytes(segment.read_bytes()[:-3000])
    expect(visit(report(tmp_path, run.path)).locator("#verdict")).to_contain_text(re.compile(words, re.S))


def test_names_stay_text(tmp_path, visit):
    def tamper(model, step):
        model[0].bias.grad[0] = torch.nan

    model = nn.Sequential(OrderedDict(zip(AWKWARD, [nn.Linear(7, 3), *(nn.Linear(3, 3) for _ in "abc")], strict=True)))
    page = visit(report(tmp_path, run_of(tmp_path / "run", model, tamper=tamper).path))
    for place in ("h1", "[data-link]", "#picked h2", "#lines-key"):
        expect(page.locator(place)).to_contain_text(AWKWARD[0])
    for name in AWKWARD:
        expect(hover(page, f"{name}.weight", 0)).to_contain_text(name)
    assert page.locator("img, b").count() == 0


@needs_fsdp_mean
def test_shards_are_merged_and_a_part_is_marked(tmp_path, visit):
    dumps = launch(Path(__file__).with_name("sharded_job.py"), tmp_path)
    norm = metrics(run_of(tmp_path / "alone"), 0)["0.weight:grad"].outputs[0].norm
    page = visit(report(tmp_path, dumps / "fsdp"))
    assert shown(page, "norm") == pytest.approx(norm, rel=1e-3)
    expect(page.locator("body")).not_to_contain_text("partial", use_inner_text=True)
    page.locator("#quantity").select_option("activation")
    expect(page.locator("#count")).to_have_text("2 of 2 rows")
    expect(hover(page, "2 (rank 1)", 0)).to_contain_text("2 (rank 1)")
    page = visit(report(tmp_path, dumps / "fsdp", "--ranks", "1"))
    assert shown(page, "norm") < 0.99 * norm
    for place in ("#verdict", "#map-key", "#whole-key", "#picked"):
        expect(page.locator(place)).to_contain_text("partial")


def test_two_runs_are_drawn_together_under_the_verdict(tmp_path, faulty, visit):
    def healthy(model, step):
        return step == SPIKE or faults(model, step)

    model = nn.Sequential(OrderedDict((f"layer{number}", layer) for number, layer in enumerate(mlp())))
    reference = run_of(tmp_path / "reference", model, 30, healthy, quantities="grad,param,update")
    (names := tmp_path / "map.json").write_text(json.dumps({"*": "layer*"}))
    page = visit(report(tmp_path, faulty.path, reference.path, "--map", names))
    expect(page.locator("#verdict")).to_contain_text(re.compile(f"diverged.*step {SPIKE}.*2.weight:grad", re.S))
    expect(page.locator("#picked h2")).to_have_text(f"2.weight:grad, step {SPIKE}")
    expect(page.locator("#lines-key")).to_contain_text("2.weight, reference")
    assert shown(page, "norm") == pytest.approx(1e3 * shown(page, "norm", side=2), rel=2e-3)
