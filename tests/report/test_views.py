"""What the report says and where it leads, in a real browser of 1280 by 720."""

import csv
import json
import re
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
import torch
from playwright.sync_api import expect

import npu_probe
from npu_probe.analysis.result import Comparison
from npu_probe.report import token_map
from tests.distributed.conftest import launch
from tests.report import scenes
from tests.report.support import AWKWARD, dump, invoke, model_of, report
from tests.report.test_trends import TILE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("views"),
    pytest.mark.filterwarnings("ignore::npu_probe.ProbeWarning"),
    pytest.mark.xdist_group("report views"),
]
CULPRIT, WRITE, READER = (
    "second:aten.mul.Tensor:forward",
    "second:aten.copy_.default:forward",
    "second.act:aten.tanh.default:forward",
)

# Keeps the texts that are now on each canvas, with their colours.
NOTE_TEXTS = """(() => {
    const {fillText, scale} = CanvasRenderingContext2D.prototype;
    CanvasRenderingContext2D.prototype.scale = function (...factors) {
        this.canvas.texts = [];
        scale.apply(this, factors);
    };
    CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
        this.canvas.texts.push({text: String(text), colour: this.fillStyle, x: place[0], y: place[1]});
        fillText.call(this, text, ...place);
    };
})()"""
# The columns of a canvas, from left to right, that have a reddish pixel.
RED_COLUMNS = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height), found = new Set();
    for (let at = 0; at < data.length; at += 4) if (data[at] > data[at + 2] + 12) found.add((at / 4) % canvas.width);
    return [...found].sort((a, b) => a - b);
}"""
# Each visible text with its contrast as WCAG defines it, against what is painted behind it.
CONTRASTS = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = (layers) => {
        for (const fillStyle of ["white", ...layers]) Object.assign(pen, {fillStyle}).fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((x) => x / 255)
            .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
    return [...document.body.querySelectorAll("*")].filter((node) => node.checkVisibility()).flatMap((node) => {
        const own = [...node.childNodes].filter((child) => child.nodeType === 3).map((child) => child.data);
        const text = own.join("").trim() || (node.tagName === "SELECT" && node.value);
        const texts = [...(node.texts ?? []), ...(text ? [{text, colour: getComputedStyle(node).color}] : [])];
        if (node.placeholder) texts.push({text: "placeholder", colour: getComputedStyle(node, "::placeholder").color});
        return texts.map(({text, colour}) => {
            const [a, b] = [luminance([...behind(node), colour]) + 0.05, luminance(behind(node)) + 0.05];
            return [text, Math.max(a / b, b / a)];
        });
    });
}"""
# The focused element, and whether it has an outline and is in the window.
FOCUS_SHOWS = """() => {
    const node = document.activeElement, {top, bottom} = node.getBoundingClientRect(), style = getComputedStyle(node);
    const isOutlined = style.outlineStyle !== "none" && parseFloat(style.outlineWidth) > 0;
    return [node.id || node.innerText, isOutlined && bottom > 0 && top < innerHeight];
}"""


def noting_texts(page):
    page.add_init_script(NOTE_TEXTS)


def texts_on(canvas):
    return canvas.evaluate("canvas => canvas.texts")


def at(step, call):
    return f"#step={step}&rank=0&call={call.replace('#', '%23')}"


def place(page):
    """What the address holds, once it is written."""
    page.wait_for_function("() => !address.pending && !address.timer")
    return dict(parse_qsl(urlsplit(page.url).fragment))


def expect_call(page, name):
    expect(page.locator("#call h2")).to_have_text(name)


def links(page, title, value=0):
    return page.locator(".value").nth(value).locator(".links", has_text=title).locator("a")


def dumps_of(file):
    return [file.parent.parent / name for name in ("target", "reference")]


# Where


def test_the_map_is_over_the_dimensions_that_hold_the_error(scene, visit):
    page = visit(scene("slices"), before=noting_texts)
    for shown in ("#verdict", ".where >> nth=0"):
        expect(page.locator(shown)).to_contain_text("dim 2: 61-63 of 64")
    figure = page.locator("figure.errors").first
    canvas, across, down = (
        figure.locator("canvas"),
        *(figure.get_by_label(f"Dimension {x}") for x in ("across", "down")),
    )
    expect(across).to_have_value("2")
    ticks = {each["text"]: each["x"] for each in texts_on(canvas)[:9]}
    cell, red = (ticks["56"] - ticks["0"]) / 56, canvas.evaluate(RED_COLUMNS)
    assert (red[0], red[-1]) == pytest.approx((ticks["0"] + 60.5 * cell, ticks["0"] + 63.5 * cell), abs=2)
    canvas.hover(position={"x": ticks["0"] + 62 * cell, "y": 10})
    expect(page.locator("#tip")).to_contain_text(re.compile(r"dim \d: 0\ndim 2: 62\nlargest difference ≈ \d\.\de-01"))
    canvas.hover(position={"x": ticks["32"], "y": 10})
    expect(page.locator("#tip")).to_contain_text(re.compile("dim 2: 32\noff by less than"))

    across.select_option("1")
    down.select_option("0")
    assert len(canvas.evaluate(RED_COLUMNS)) > 60 * cell  # every head is wrong
    assert place(page)["map"].endswith(":0,1")
    page.reload()
    expect(across).to_have_value("1")
    expect(down).to_have_value("0")
    down.select_option("1")  # the two change places
    expect(across).to_have_value("0")


def test_links_lead_through_views_and_writes_into_slices(scene, visit):
    page = visit(scene("slices"), at(1, WRITE))
    links(page, "Read by").filter(has_text=READER).click()
    expect_call(page, READER)
    expect(links(page, "Made by", 1)).to_have_text([WRITE, "second:aten.clone.default:forward"])
    links(page, "Made by", 1).last.click()
    expect(links(page, "Read by")).to_contain_text(["slice", CULPRIT, "slice", WRITE])
    expect(links(page, "Made by", 1)).to_contain_text(["transpose", "addmm"])
    links(page, "Made by", 1).last.click()
    expect(links(page, "Read by").filter(has_text="clone")).to_have_count(1)


def test_a_written_tensor_leads_on_when_a_module_returns_it(tmp_path, visit):
    def fill(x):
        y = x * 2
        early = y[:, :2]
        y[:, -3:] = x[:, :3] + 1
        early.sum()
        y[:, :1] = 0
        return y

    page = visit(report(tmp_path, dump(tmp_path / "run", model_of(fill))), at(0, "middle:aten.copy_.default:forward"))
    expect(links(page, "Read by").first).to_have_text("middle:aten.sum.default:forward")
    links(page, "Read by").filter(has_text="fill_").click()
    expect(links(page, "Read by").filter(has_text="last:aten.addmm.default:forward")).to_have_count(1)


def test_the_page_of_a_nan_has_the_path_that_the_command_prints(scene, visit):
    page = visit(file := scene("overflow"))
    printed = re.findall(r"(?:path|->) +(\S+)", invoke("nan", file.parent.parent / "dump").output)
    assert len(printed) == 5
    expect(page.locator("#path a")).to_have_text(printed)
    page.locator("#path a").nth(2).click()
    expect_call(page, printed[2])


def test_the_middle_of_a_long_path_unfolds(tmp_path, visit):
    run = dump(tmp_path / "run", model_of(torch.log, list("abcdefghij")))
    path = json.loads(invoke("nan", run, "--json").output)["path"]
    page = visit(report(tmp_path, run))
    expect(page.locator("#path a:visible")).to_have_text([*path[:3], *path[-3:]])
    page.get_by_text(f"{len(path) - 6} more").click()
    expect(page.locator("#path a:visible")).to_have_text(path)


@pytest.mark.parametrize("columns", [2048, 7])
def test_modules_by_tokens(scene, visit, tmp_path, monkeypatch, columns):
    monkeypatch.setattr(token_map, "MOST_COLUMNS", columns)
    dumps = dumps_of(scene("rollout"))
    page, result = visit(report(tmp_path, *dumps), before=noting_texts), npu_probe.compare(*dumps)
    expect(page.locator("#verdict")).to_contain_text(re.compile("position: 9-13 of 14.*over 26 tokens", re.S))
    page.get_by_role("link", name="Tokens").click()
    position = "9" if columns > 28 else "8-11"
    expect(page.locator("#token")).to_contain_text(re.compile(f"sequence 0, position {position}layers.1:Attention"))
    page.select_option("#sequence", "1")
    page.fill("#modules", "out")
    canvas = page.locator("#token-map")
    page.wait_for_function("() => byId('token-map').texts.length === 3")
    assert [each["text"] for each in texts_on(canvas)] == [f"layers.{number}.out" for number in range(3)]
    last = page.evaluate("tokens.x(tokens.columns.length - 0.5)")
    canvas.hover(position={"x": last, "y": 5})
    expect(page.locator("#tip")).to_contain_text(re.compile(r"error ≈ \S+e-0[34] in layers.0.out|no difference"))
    canvas.click(position={"x": last, "y": 20})
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#token")).to_contain_text(
        re.compile(r"position (12|8-11)layers.*error ≈ \S+e-01 in layers.1.out")
    )
    shown = page.inner_text("#token")
    id, position, *scores = re.search(r"token (\d+) at position (\d+): (\S+), and (\S+)", shown).groups()
    (score,) = (each for each in result.logprobs.tokens if (each.sequence, each.position) == (1, int(position)))
    assert (int(id), *map(float, scores)) == pytest.approx((score.token, score.target, score.reference), rel=1e-4)
    place(page)
    page.reload()
    expect(page.locator("#token")).to_have_text(shown, use_inner_text=True)
    page.locator("#token a").click()
    expect_call(page, "layers.1.out:Linear:forward")


def test_the_ranking_is_the_results_and_leads_to_the_worst_call(scene, visit):
    page = visit(scene("quantised"), "#view=ranking")
    ranking = npu_probe.compare(*dumps_of(scene("quantised")), rtol=0.08).ranking
    rows = page.locator(".ranking tbody tr")
    expect(rows).to_contain_text([f"{each.module}forward{each.error:.1e}{each.sqnr:.1f}" for each in ranking])
    expect(rows.filter(has_text="culprit")).to_contain_text(["layers.1.down"])
    rows.first.locator("a").click()
    expect_call(page, "layers.1.down:Int8Linear:forward")
    assert place(page)["step"] == "2"


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("port", ["blocks.1.gate_up", "layers.1.up, layers.1.gate"]),
        ("rollout", ["0", "sequence 1: 14 tokens in 9 calls", "sequence 1: 14 tokens in 1 call", "14"]),
        ("ranks", ["target", "the model", "output", "slices of ranks 0, 1, joined along dim 0"]),
    ],
)
def test_alignment_says_what_it_inferred(scene, visit, name, row):
    page = visit(scene(name), "#view=alignment")
    expect(page.locator("#alignment-view tr", has_text=row[1]).last.locator("td")).to_have_text(row)


def test_each_part_of_a_fused_call_can_be_selected_and_only_the_wrong_one_is_blamed(visit, tmp_path):
    torch.manual_seed(0)
    original, ids = scenes.ported.Original(), torch.randint(100, (2, 8))
    served = scenes.ported.Serving(original, False)
    served.blocks[1].gate_up.weight.data[-8:] *= -1
    for name, model in (("a", served), ("b", original)):
        with npu_probe.capture(model, tmp_path / name, task="tensor", level="L0"):
            model(ids)
    page = visit(report(tmp_path, tmp_path / "a", tmp_path / "b"))
    expect_call(page, "blocks.1.gate_up:Linear:forward (part 2)")
    rows = len(served.blocks[1].gate_up.weight)
    expect(page.locator(".where").first).to_contain_text(f"dim 0: {rows - 8}-{rows - 1} of {rows}")
    page.locator(".row", has_text="Linear (part 1)").click()
    expect(page.locator("#call .state").first).to_have_text("same bits")


# Place


def test_reload_back_and_a_pasted_link_keep_the_place(scene, visit):
    page = visit(scene("slices"))
    page.select_option("#part", index=0)
    page.locator("#search").press_sequentially("first tanh.d")
    page.locator(".row", has_text="aten.tanh.default #1").click()
    name = "first.act:aten.tanh.default:forward#1"
    assert place(page) == {"step": "0", "rank": "0", "call": name, "search": "first tanh.d"}
    plot = page.locator("#plot")
    plot.drag_to(plot, source_position={"x": 60, "y": 60}, target_position={"x": 500, "y": 60})
    address = place(page) and f"#{urlsplit(page.url).fragment}"
    page.reload()
    for each in (page, visit(scene("slices"), address)):
        expect_call(each, name)
        expect(each.locator("#search")).to_have_value("first tanh.d")
        expect(each.locator("#part")).to_have_value("0")
        for shown in ("#unzoom", "#call h2", ".row[aria-selected=true]"):
            expect(each.locator(shown)).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#unzoom")).to_be_hidden()
    page.go_back()
    expect_call(page, CULPRIT)
    page.go_back()  # all that was typed is one entry
    expect(page.locator("#search")).to_have_value("")
    page.go_back()
    expect(page.locator("#part")).to_have_value("1")
    page.goto(scene("slices").as_uri() + at(2, WRITE))  # pasted into the open page
    expect_call(page, WRITE)
    for address, notice in ((at(9, WRITE), "does not have the step"), (at(0, AWKWARD[0]), f"no call {AWKWARD[0]}")):
        page.goto(scene("slices").as_uri() + address)
        expect(page.locator("#notice")).to_contain_text(notice)


def test_a_search_survives_steps_ranks_and_keys(scene, visit, tmp_path):
    page = visit(report(tmp_path, dumps_of(scene("ranks"))[0]))
    page.fill("#search", "addmm")
    for label in ("step 0, rank 1", "step 1, rank 1"):
        page.select_option("#part", label=label)
        expect(page.locator("#count")).to_contain_text("2 of")
    page.locator("#search").press("Enter")
    expect_call(page, "0:aten.addmm.default:forward")
    for key in ("Enter", "ArrowUp", "ArrowLeft", "ArrowRight", *["ArrowDown"] * 4, "Enter"):
        page.keyboard.press(key)
    expect_call(page, "1:aten.addmm.default:forward")
    links(page, "Read by").first.click()  # to a call that the search hides
    expect(page.locator("#call h2")).not_to_contain_text("addmm")
    assert place(page).items() >= {"step": "1", "rank": "1", "search": "addmm"}.items()
    expect(page.locator("#count")).to_contain_text("2 of")

    page = visit(scene("slices"))
    page.check("#only-marked")
    page.select_option("#part", index=0)
    expect(page.locator("#count")).to_contain_text("0 of")
    page.locator("#tree").press("Enter")
    expect(page.locator("#only-marked")).to_be_checked()


def test_the_monitors_page_keeps_its_place(scene, visit):
    page = visit(scene("spike"))
    title = page.locator("#picked h2")
    page.fill("#filter", "bias")
    page.locator("#filter").press("Enter")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Shift+ArrowDown")
    page.select_option("#quantity", "update")
    expect(title).to_have_text(f"2.bias:update, step {scenes.SPIKE + 1}")
    page.select_option("#figure", "max")
    assert place(page) == {
        "quantity": "update",
        "step": "24",
        "rows": "0.bias\n2.bias",
        "search": "bias",
        "figure": "max",
    }
    page.reload()
    for each in (page, visit(scene("spike"), f"#{urlsplit(page.url).fragment}")):
        expect(each.locator("#picked h2")).to_have_text("2.bias:update, step 24")
        expect(each.locator("#lines-key")).to_have_text("0.bias2.bias")
        expect(each.locator("#lines-title")).to_have_text("update, max")
        expect(each.locator("#count")).to_have_text("12 of 24 rows")
    page.go_back()
    page.go_back()
    expect(title).to_have_text("2.bias:grad, step 24")


def test_a_click_brings_what_it_changed_into_view(scene, visit):
    page = visit(scene("slices"))
    expect(page.locator("canvas.map").first).not_to_be_in_viewport(ratio=1)
    page.locator("#verdict a").first.click()
    for shown in ("#call h2", "canvas.map >> nth=0", "#plot", ".row[aria-selected=true]"):
        expect(page.locator(shown)).to_be_in_viewport(ratio=1)

    page = visit(scene("spike"))
    expect(page.locator("#lines")).not_to_be_in_viewport(ratio=1)
    page.locator("#map").click(position=page.evaluate(TILE, ["4.bias", 10])["position"])
    expect(page.locator("#picked h2")).to_have_text("4.bias:grad, step 10")
    for shown in ("#lines", "#picked", "#map"):
        expect(page.locator(shown)).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(("name", "address"), [("slices", ""), ("rollout", "#view=tokens"), ("spike", "")])
def test_focus_is_always_visible(scene, visit, name, address):
    page, seen = visit(scene(name), address), []
    page.keyboard.press("Tab")
    while page.evaluate("document.activeElement !== document.body"):
        seen.append(page.evaluate(FOCUS_SHOWS))
        page.keyboard.press("Tab")
    assert len(seen) > 5 and all(shows for _, shows in seen), seen


def test_focus_is_kept_by_a_link_and_shown_in_the_tree(scene, visit):
    page = visit(scene("slices"), at(1, WRITE))
    links(page, "Read by").first.press("Enter")
    expect(page.locator("#call")).to_be_focused()
    assert page.evaluate(FOCUS_SHOWS) == ["call", True]
    page.locator(".row", has_text="first").click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#cursor")).to_have_css("outline-style", "solid")


# Truth


def labels(page):
    """For each call of the step in view: its label, and those of its results with what is said of their errors."""
    return page.evaluate("""() => part.calls.map((call) => {
        const values = call.outputs.map((port) => named("value", part.values[named("port", port).value]));
        return [call.name, STATES[call.state], values.map((value) => [STATES[value.state], value.basis])];
    })""")


def test_labels_are_the_judges_outcomes(scene, visit, tmp_path):
    page = visit(scene("slices"), "#step=0")
    npu_probe.compare(*dumps_of(scene("slices")), steps=0, csv=tmp_path / "calls.csv")
    table = csv.DictReader((tmp_path / "calls.csv").read_text("utf-8-sig").splitlines())
    outcomes = {row["name"]: row["call_result"] for row in table if row["call_result"] != "only in reference"}
    without = ("idle", "covered", "unchecked")
    for name, state, values in labels(page):
        assert outcomes[name] in (("unchecked", "only in target") if state in without else (state,)), name
        assert state not in without or not any("same bits" in value or "equal" in value for value in values), name
    assert {state for _, state, _ in labels(page)} >= {"equal", "within", "covered"}


def test_a_view_of_equal_runs_does_not_read_as_compared_and_not_compared(tmp_path, visit):
    runs = [dump(tmp_path / name, model_of(lambda x: (x[:, :2], x + 1)[1])) for name in "ab"]
    page = visit(report(tmp_path, *runs), at(0, "middle:aten.slice.Tensor:forward"))
    call, result = page.locator("#call .state").first, page.locator(".value").first
    expect(call).to_have_text("nothing to compare")
    expect(result).to_contain_text("not judged")
    expect(result).not_to_contain_text("same bits")


def test_a_step_behind_the_culprit_is_not_judged_unless_a_run_followed(scene, visit):
    page = visit(scene("slices"), at(2, CULPRIT))
    assert {state for _, state, _ in labels(page)} == {"unjudged"}
    for shown in ("#notice", "#legend", "#call .state >> nth=0", "#part option:checked"):
        expect(page.locator(shown)).to_contain_text("not judged")
    expect(page.locator("#explorer")).not_to_contain_text(re.compile("band|explain"), use_inner_text=True)

    page = visit(scene("quantised"), "#step=2")
    states = {name: state for name, state, _ in labels(page)}
    assert states["layers.1.down:Int8Linear:forward"] == "finding" and "unjudged" not in states.values()


def test_a_call_that_stands_in_the_way_of_a_pass_is_not_checked(tmp_path, visit):
    runs = [dump(tmp_path / name, model_of(), task=task) for name, task in (("a", "structure"), ("b", "statistics"))]
    page = visit(report(tmp_path, *runs))
    expect(page.locator("#call .state").first).to_have_text("not checked")
    assert not {state for _, state, _ in labels(page)} & {"equal", "within"}


def test_inf_is_not_nan_and_a_mask_is_neither(scene, visit):
    page = visit(scene("overflow"))
    page.check("#only-marked")
    for operator, figure in (("exp", "Inf"), ("neg", "Inf"), ("sub", "NaN")):
        expect(page.locator(".row", has_text=f"aten.{operator}.").locator(".figure")).to_have_text(figure)
    expect(page.locator(".where").first).to_have_text("Where it is Infdim 0: 2 of 8; dim 1: 0-2 of 8")
    expect(page.locator(".row", has_text="masked_fill")).to_have_count(0)

    page = visit(scene("clean"), at(0, "1:aten.masked_fill.Scalar:forward"))
    expect(page.locator("#call .state")).to_have_text("a mask, or on purpose")
    expect(page.locator(".row:is(.nan, .inf, .over), canvas.map")).to_have_count(0)
    assert not page.locator("#plot").evaluate(RED_COLUMNS)  # nor orange


def test_only_a_known_pass_is_green(scene, visit, tmp_path, monkeypatch):
    def is_green(file):
        colour = visit(file).locator(".badge").evaluate("badge => getComputedStyle(badge).backgroundColor")
        red, green, _ = map(int, re.findall(r"\d+", colour))
        return green > red

    assert is_green(scene("ranks")) and is_green(scene("clean"))
    monkeypatch.setattr(Comparison, "_word_for_pass", lambda _: "novel")
    assert not is_green(report(tmp_path, *dumps_of(scene("ranks"))))


def test_the_stretch_before_an_update_is_not_called_forward(scene, visit):
    page = visit(scene("slices"), "#zoom=40-190", noting_texts)
    names = [each["text"] for each in texts_on(page.locator("#plot")) if each["y"] < 20]
    assert names == ["forward", "backward", "before the update", "optimizer"]
    page.fill("#search", "vector_norm")
    expect(page.locator(".row", has_text="vector_norm").first).to_contain_text("before the update")


def test_the_path_of_a_nan_leads_to_the_other_rank_of_a_ddp_job(tmp_path, visit):
    page = visit(report(tmp_path, launch(Path(__file__).with_name("ddp_job.py"), tmp_path) / "ddp"))
    page.click("#path summary")
    ranks = []
    for link in page.locator("#path a").all():
        other, _, name = link.inner_text().rpartition(": ")
        link.click()
        expect_call(page, name)
        ranks.append(place(page)["rank"])
        assert ranks[-1] == ("0" if other else "1")
    assert set(ranks) == {"0", "1"}
    stretches = [name for _, name in page.evaluate("part.stretches")]
    assert stretches == ["forward", "backward", "before the update", "optimizer"]


def test_the_stretch_after_an_update_is_not_called_forward(tmp_path, visit):
    model = model_of()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with npu_probe.capture(model, tmp_path / "run") as probe:
        (loss := model(torch.randn(4, 8)).sum()).backward()
        optimizer.step()
        torch.exp(loss.detach())  # as for a log
        probe.step()
    page = visit(report(tmp_path, tmp_path / "run"), "#search=aten.exp.")
    expect(page.locator(".row", has_text="aten.exp.")).to_contain_text("after the update")


def test_the_tensor_that_shows_a_culprits_error_is_not_unchecked_and_its_rounding_is_blank(tmp_path, visit):
    for name, bug, dtype in (("target", 2.0, torch.bfloat16), ("reference", 1.0, torch.float32)):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*map(scenes.CausalAttention, (1.0, bug))).to(dtype)
        with npu_probe.capture(model, tmp_path / name, task="tensor"), torch.no_grad():
            model(torch.randn(2, 64, 64).to(dtype) * 3)
    value = visit(report(tmp_path, tmp_path / "target", tmp_path / "reference")).locator(".value").first
    expect(value.locator(".where")).to_contain_text("dim 2: 61-63 of 64")
    expect(value.locator(".state")).to_have_text("covered by others")
    canvas = value.locator("canvas.map")
    assert canvas.evaluate(RED_COLUMNS)[0] > 0.9 * canvas.evaluate("canvas => canvas.width")


def test_a_copied_link_to_another_view_keeps_the_place(scene, visit):
    page = visit(scene("quantised"), "#step=2&search=down")
    copied = page.locator("#views a", has_text="Tokens").get_attribute("href")
    assert dict(parse_qsl(copied[1:])).items() >= {"step": "2", "search": "down", "view": "tokens"}.items()


@pytest.mark.parametrize("name", ["slices", "spike"])
def test_a_file_that_is_cut_short_or_damaged_says_so(scene, visit, tmp_path, name):
    page, whole = visit(scene(name)), scene(name).read_bytes()
    expect(page.locator("#cut")).to_be_hidden()
    page = page.context.new_page()
    for number, end in enumerate((2000, whole.index(b"<h1>"), len(whole) // 2, len(whole) - 500)):
        (file := tmp_path / f"{number}.html").write_bytes(whole[:end])
        page.goto(file.as_uri())
        expect(page.get_by_text("This file is cut short")).to_be_in_viewport()
    (file := tmp_path / "damaged.html").write_bytes(whole.replace(b">H4sI", b">AAAA"))
    page.goto(file.as_uri())
    expect(page.locator("#notice")).to_contain_text("may be damaged")


def test_text_has_the_contrast_of_wcag_aa_in_both_themes(scene, visit, tmp_path):
    inconclusive = report(tmp_path, dump(tmp_path / "run", model_of(), task="structure"))
    views = [("slices", at(2, CULPRIT)), ("slices", "#step=1"), ("overflow", ""), ("clean", ""), ("spike", "")]
    views += [("rollout", f"#view={view}") for view in ("tokens", "ranking", "alignment")]
    page = visit(inconclusive, before=noting_texts)
    for url in (page.url, *(scene(name).as_uri() + address for name, address in views)):
        page.goto(url)
        page.wait_for_selector("body[data-ready]")
        page.evaluate("address.open()")  # it tells when a change of the address alone is shown
        page.wait_for_function("() => !document.querySelector('.pictures:empty')")
        found = []
        for theme in ("dark", "light"):  # it opens in the light one, and must draw its canvases again
            page.evaluate("window.hasChanged = false; DARK.addEventListener('change', () => (hasChanged = true))")
            page.emulate_media(color_scheme=theme)
            page.wait_for_function("() => window.hasChanged")
            page.evaluate("showTip({clientX: 0, clientY: 0}, 'a tip')")
            found.append(page.evaluate(CONTRASTS))
            assert len(found[-1]) > 15 and not [each for each in found[-1] if each[1] < 4.5], (url, theme)
        assert found[0] != found[1]
