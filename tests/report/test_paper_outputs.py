"""Tables, figures and the report as people get them: in Markdown, through pdflatex, and in a browser."""

import re
import shutil
import subprocess

import pandas as pd
import pytest
from PIL import Image
from written_runs import finish, four_examples

from georeason.ear.results import finished_runs
from georeason.ear.tables import reported
from georeason.evaluation.bootstrap import Estimate
from georeason.evaluation.figures import draw_curves, write_figure
from georeason.evaluation.findings import findings
from georeason.evaluation.layout import lay_out
from georeason.evaluation.tables import Table, estimate_table, read_table, write_table
from georeason.pipeline.report import Report, write_page, write_tables
from georeason.settings import load_settings

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
ODD = r"[*] \undefined{ 50% $x^2$ <b>#&~_| é 港"
LOG = [{"step": step, "rewards/format": step / 9} for step in range(9)]


def about(value):
    return Estimate(value, value - 1, value + 1, 10)


SEARCH = estimate_table(
    {
        (variant, task): {metric: about(score), "tokens": about(tokens)}
        for variant, score, tokens in (("greedy", 50, 200), ("a_new_search", 60, 900), ("pass_at_n", 70, 800))
        for task, metric in [
            ("grounding", "miou"),
            *((t, "accuracy") for t in ("counting", "vqa", "new")),
            ("all", "mean"),
        ]
    }
    | {("a_new_search_minus_greedy", "all"): {"mean": about(10)}, ("beam_minus_greedy", "all"): {"mean": about(-0.5)}}
)


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    """Two of the paper's backbones, with ablations and a second seed."""
    data = four_examples(tmp_path_factory.mktemp("test_layouts"))
    finish(data, "baseline", 0)
    sft = finish(data, "sft", 3).key
    finish(data, "sft", 2, seed=1)
    finish(data, "ear", 4, sft=sft)
    finish(data, "ear", 1, ablation="no_tag_reward", sft=sft, reward_tags=0)
    finish(data, "ear", 2, ablation="grpo_only", cold_start=False)
    finish(data, "sft", 1, backbone="qwen3-vl-4b")
    settings = load_settings("paper", out=data.path)
    write_tables(settings, finished_runs(settings, data), data)
    report = Report(settings, data, runs=[])
    report.table(SEARCH, "search_gains", "Search")
    report.figure(draw_curves(LOG, title="Training"), "curves")
    return settings


def rows(profile, name):
    lines = (profile.folder / "tables" / f"{name}.md").read_text().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]


@pytest.mark.slow
def test_ears_tables_have_the_papers_layouts(profile):
    header, ours, other = rows(profile, "table2")
    assert header == [
        "Model",
        *(f"{s}: {m}" for s in ("Baseline", "SFT", "EAR") for m in ("Subject", "Object", "Mean")),
    ]
    assert ours[:5] == ["qwen2.5-vl-3b", "0.00", "0.00", "0.00 [0.0, 0.0]", "75.00"]
    assert ours[7:] == ["**100.00**", "**100.00**", "**100.00** [100.0, 100.0]"]
    assert other[1:5] == ["missing", "missing", "missing", "25.00"]
    assert [row[:2] + row[-1:] for row in rows(profile, "reported")[1:3]] == [
        ["Qwen2.5-VL-3B", "Ours", "**100.00** [100.0, 100.0]"],
        ["Qwen2.5-VL-3B", "Reported", "**40.41**"],
    ]
    assert [row[1:3] + row[3].split()[:1] for row in rows(profile, "table3")[:4]] == [
        ["SFT", "GRPO", "Subject"],
        ["✓", "✗", "75.00"],
        ["✗", "✓", "50.00"],
        ["✓", "✓", "**100.00**"],
    ]


@pytest.mark.slow
def test_the_page_lays_out_from_a_csv_file_what_was_written(profile):
    for path in (profile.folder / "tables").glob("*.csv"):
        write_table(read_table(path), profile.out / "again", path.stem, "")
        again = (profile.out / "again" / f"{path.stem}.md").read_text()
        assert path.with_suffix(".md").read_text().endswith(again), path.name


def test_another_models_reported_means_get_rows_of_their_own(tmp_path):
    data = four_examples(tmp_path)
    ours = {"mine": {"sft": finish(data, "sft", 1, backbone="some/model")}}
    [grid] = lay_out(reported(ours, data.test, ["sft", "grpo_only", "ear"]), "table3_reported")
    means = {names: cells[-1].text for names, cells in grid.rows}
    assert list(means)[::3] == [
        ("mine", "Ours", "✓", "✗"),
        ("Qwen2.5-VL-3B", "Reported", "✓", "✗"),
        ("Qwen3-VL-4B", "Reported", "✓", "✗"),
    ]
    assert list(means.values())[:6] == ["25.00", "missing", "missing", "28.79", "15.49", "40.41"]


def test_tasks_go_across_and_neither_a_ceiling_nor_a_cost_is_the_best():
    scores, costs, gains = lay_out(SEARCH, "search")
    assert scores.columns[::3] == [("Grounding", "mIoU"), ("New", "Accuracy")]
    assert {names[0]: {cell.best for cell in cells} for names, cells in scores.rows} == {
        "Greedy": {False},
        "A new search": {True},
        "Pass@N (ceiling)": {False},
    }
    assert not any(cell.best for _, cells in costs.rows for cell in cells)
    assert [(names[0], cells[0].text, cells[0].interval) for names, cells in gains.rows] == [
        ("A new search vs Greedy", "+10.00", "[+9.00, +11.00]"),
        ("Beam search vs Greedy", "-0.50", "[-1.50, +0.50]"),
    ]


def test_the_best_error_rate_is_the_lowest_and_an_unknown_metric_or_a_tie_has_none():
    values = {"a": (1, 5, 7), "b": (2, 6, 7)}
    names = "false_alarm_rate", "my_metric", "auc"
    table = estimate_table({(v, "t"): dict(zip(names, map(about, row), strict=True)) for v, row in values.items()})
    [grid] = lay_out(table)
    assert [[cell.best for cell in cells] for _, cells in grid.rows] == [[True, False, False], [False] * 3]


def test_a_notebook_shows_names_as_text_and_what_is_missing():
    table = estimate_table(
        {("<b>", "t"): {"sub": Estimate(1, 0.5, 2, 4), "obj": None}, ("ear", "t"): {"sub": about(4)}}
    )
    html = Table(table, "<i>").html
    assert "&lt;i&gt;" in html
    assert re.findall(r"<t[hd](?: [^>]*)?>(.*?)</t[hd]>", html) == [
        *("Method", "Subject", "Object"),
        *("&lt;b&gt;", "1.00<br><small>[0.5, 2.0]</small>", "missing"),
        *("EAR", "<b>4.00</b><br><small>[3.0, 5.0]</small>", ""),
    ]


@pytest.mark.parametrize(
    ("gain", "verdict"), [(1.5, "Helped"), (1, "No clear effect"), (-1, "No clear effect"), (-2, "Hurt")]
)
def test_an_effect_is_clear_if_its_interval_leaves_out_zero(gain, verdict):
    scores = {("round6_minus_start", "grounding"): {"giou": about(50), "acc@0.5": about(gain)}}
    method, [found] = findings("remotezero_gains", estimate_table(scores))
    assert (method, found.subject, found.verdict) == ("RemoteZero", "Round 6 vs Starting model", verdict)


@pytest.mark.slow
def test_a_figures_files_have_plain_panel_names_and_no_title(tmp_path):
    titled, bare = draw_curves(LOG, title="A title"), draw_curves(LOG)
    assert write_figure(titled, tmp_path, "titled", "Its origin") == "A title. Its origin."
    write_figure(bare, tmp_path, "bare", "")
    assert Image.open(tmp_path / "titled.png").tobytes() == Image.open(tmp_path / "bare.png").tobytes()
    assert [text.get_visible() for text in titled.texts] == [True]  # a notebook still shows it
    assert titled.axes[0].get_title() == "Format reward"
    pdf = (tmp_path / "titled.pdf").read_bytes()
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf) == (True, False)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_every_table_compiles_and_fits_the_page(profile, tmp_path):
    shutil.copytree(profile.folder / "tables", tmp_path, dirs_exist_ok=True)
    write_table(estimate_table({(f"{ODD}{n}", "t"): {ODD: about(-n)} for n in range(50)}), tmp_path, "long", ODD)
    write_table(pd.DataFrame({ODD: [ODD, None], "count": [1, 2], "note": [ODD, ODD]}), tmp_path, "unknown", ODD)
    write_table(estimate_table({}), tmp_path, "empty", "No rows")
    inputs = "".join(rf"\input{{{path.name}}}\clearpage" for path in sorted(tmp_path.glob("*.tex")))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{amssymb,booktabs,graphicx}}\begin{{document}}{inputs}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout[-2000:]
    assert not re.findall("Overfull.*|Float too large.*", done.stdout)
    labels = re.findall(r"\\newlabel\{(.*?)\}", (tmp_path / "paper.aux").read_text())
    assert {"tab:table2", "tab:table4_reported", "tab:long-3"} < set(labels)
    assert len(labels) == len(set(labels))


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_report_reads_on_a_phone_and_on_a_laptop(profile):
    playwright, requests = pytest.importorskip("playwright.sync_api"), []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS.split()).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := write_page(profile).as_uri())
        page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
        for width, height in ((390, 844), (1366, 768)):
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            sizes = page.locator("p, li, td, th, small, code, dd").evaluate_all(
                "all => all.map(element => parseFloat(getComputedStyle(element).fontSize))"
            )
            assert min(sizes) >= 12

            assert page.locator("h2").all_inner_texts()[:2] == ["What was run", "Did each method help?"]
            first = page.locator(".findings li").first
            assert first.inner_text().startswith("Helped. qwen2.5-vl-3b: SFT vs Baseline: Mean Acc@0.5 +75.00 points")
            assert first.bounding_box()["y"] + page.evaluate("scrollY") < height  # on the first screen

            table = page.locator("#table-table2")
            assert table.locator("td:visible").count() == 2 * 9
            assert table.locator("td b:visible").all_inner_texts() == ["100.00"] * 3
            cells = table.locator("td:visible").evaluate_all(
                "all => all.map(td => td.getBoundingClientRect().toJSON())"
            )
            assert all(cell["right"] <= width and cell["height"] < 80 for cell in cells)  # with no need to scroll

            answer = page.locator(".answers figure").first  # a box from (5, 5) to (30, 30), in an image of 130 x 70
            image = answer.locator("image").bounding_box()
            box = answer.locator("rect.said").first.evaluate("rect => rect.getBoundingClientRect().toJSON()")
            middle = box["x"] + box["width"] / 2 - image["x"], box["y"] + box["height"] / 2 - image["y"]
            assert 250 < image["width"] < width
            assert middle == pytest.approx((17.5 * image["width"] / 130,) * 2, abs=1)
        assert {"SFT", "Subject", "Paired difference, “A vs B”"} < set(page.locator("dt").all_inner_texts())
        assert "BLEU-4" not in page.locator("dt").all_inner_texts()  # no table has it
        assert page.locator("img").evaluate("image => image.naturalWidth") > 0
    assert [url for url in requests if not url.startswith("data:")] == [address]
