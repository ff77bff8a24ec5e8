"""The manual is true to the code: its programs run, and its links, names, commands and settings exist."""

import json
import re
import shlex
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
from support import landscape, noise_examples, tiny_backbone, write_raster

import georeason as gr
from georeason.cli import main, parser
from georeason.data.examples import write_records
from georeason.pipeline import api
from georeason.settings import Settings, configs, geosolver, remotezero, rl

ROOT = Path(__file__).parents[1]
LIBRARY = ROOT / "lib" / "georeason"
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
HUB_NAME = "Qwen/Qwen2.5-VL-3B-Instruct"
# They replace an example's own values, which are for a GPU.
SHORT = {
    "train_sft": {"sft_epochs": 1, "sft_validations": 0, "image_tokens": 16, "max_new_tokens": 112},
    "train_rl": {"grpo_steps": 1, "grpo_prompts": 1, "grpo_validations": 0, "max_new_tokens": 6},
}
# What a page's examples must have printed.
PRINTS = {
    "README": "parse_rate.*scene.tif: the ship nearest to the bridge",
    "api": '"query":"the ship"',
    "architecture": r"tensor\(-\d",
    "evaluation": r"parse_rate.*\n0\.0\n",
    "fine-tuning": "scene.tif: the ship nearest to the bridge.*parse_rate.*parse_rate",
    "imagery": r"None \[\]",
    "methods": r"Estimate\(value=.*1\.4999.*-0\.5000",
    "rewards": r"0\.6 1\.5 0\.0 2\.1\nFalse \(20\.0, 30\.0, 100\.0, 50\.0\)\n.*-0\.0",
}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def commands(page, program):
    """The words after `program` in each of a page's commands."""
    lines = "".join(blocks(PAGES[page].read_text(), "bash")).replace("\\\n", " ").splitlines()
    split = (shlex.split(line, comments=True) for line in lines)
    return [words[1:] for words in split if words and Path(words[0]).name == program]


def run_examples(text):
    """In order, each with the names of those before it."""
    names = {"__name__": "__main__"}
    for example in blocks(text, "python"):
        exec(example, names)
    return names


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """All that the examples name. A folder with the Hub model's name holds a tiny model, and so is used for it."""
    folder = tmp_path_factory.mktemp("manual")
    backbone = tiny_backbone("qwen2_5_vl")
    backbone.model.generation_config.eos_token_id = [*backbone.stop_tokens, *range(0, 256, 8)]  # answers end soon
    backbone.save(folder / HUB_NAME)
    write_raster(folder / "scene.tif", np.asarray(landscape((96, 80))).transpose(2, 0, 1).astype(np.uint16) * 8)
    (folder / "images").mkdir()
    *train, test = noise_examples(folder / "images", 3)
    write_records(folder / "examples.jsonl", [*train, test.model_copy(update={"split": "test"})])
    (folder / "queries.txt").write_text("a place to moor a boat\n")
    [header, *rows] = blocks(PAGES["fine-tuning"].read_text(), "text")[0].splitlines()
    names = [f"harbour{number}.png" for number in range(1, 6)]
    for seed, name in enumerate(names, 10):
        landscape((210, 80), seed).save(folder / name)
    boxes = [row.replace(names[0], name) for name in names for row in rows]
    (folder / "boxes.csv").write_text("\n".join([header, *boxes]))
    return folder


@pytest.fixture
def reader(files, monkeypatch):
    """In that folder, with short training, and with the run that most pages go on from."""

    def shortened(train, values):
        return lambda *arguments, **settings: train(*arguments, **settings | values)

    monkeypatch.chdir(files)
    for name, values in SHORT.items():
        train = shortened(getattr(gr, name), values)
        monkeypatch.setattr(gr, name, train)
        monkeypatch.setattr(api, name, train)  # where the command finds it
    if not Path("runs/sft").exists():
        gr.train_sft(HUB_NAME, "examples.jsonl", "runs/sft")


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if blocks(path.read_text(), "python")])
def test_the_python_examples_run(page, reader, capsys):
    names = run_examples(PAGES[page].read_text())
    assert re.search(PRINTS.get(page, ""), capsys.readouterr().out, re.DOTALL)
    assert all(value.finished for value in names.values() if isinstance(value, gr.Run))


@pytest.mark.slow
def test_the_guides_commands_run(reader):
    for words in commands("fine-tuning", "georeason"):
        assert main(words) == 0, words
    assert json.loads(Path("ship.geojson").read_text())["type"] == "FeatureCollection"
    assert "rewards/CropReward" in gr.Run(Path("runs/from-queries")).log[0]


@pytest.mark.slow
def test_the_programs_in_the_manual_of_version_0_4_still_run(capsys):
    programs = blocks((ROOT / "tests" / "stored" / "programs.md").read_text(), "python")
    printed = [r"tensor\(-\d", r"(True|False|None) \[", r"0\.6 1\.5 0\.0 2\.1", r"-0\.\d+\n$", ""]
    for program, expected in zip(programs, printed, strict=True):
        exec(program, names := {})
        assert re.search(expected, capsys.readouterr().out)
    assert names["model"].active_adapters == ["default"]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, source):
    name, _, anchor = link.partition("#")
    target = source.parent / name if name else source
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_somewhere():
    links = [
        (link, path)
        for path in [*PAGES.values(), ROOT / "CHANGELOG.md"]
        for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(path))
    ]
    assert [(path.name, link) for link, path in links if not leads_somewhere(link, path)] == []
    assert {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")} <= {link for link, _ in links}  # the README's table


def test_the_pages_that_messages_and_notebooks_name_exist():
    sources = [*LIBRARY.rglob("*.py"), *ROOT.glob("notebooks/*.ipynb"), ROOT / "Makefile"]
    named = {page for path in sources for page in re.findall(r"docs/([\w-]+)\.md", path.read_text())}
    assert {"settings", "methods"} <= named <= PAGES.keys()


def is_defined(name):
    try:
        resolve_name(re.sub(r"^gr\.", "georeason.", name))
    except (ImportError, AttributeError):
        return False
    return True


@pytest.mark.parametrize("path", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda path: path.stem)
def test_the_cited_files_and_names_exist(path):
    text = prose(path)
    files = re.findall(r"`((?:lib|tests|params)/[a-z0-9_/.]*|[\w/]+\.pyi?)`", text)
    assert [name for name in files if not (ROOT / name).exists() and not (LIBRARY / name).exists()] == []
    assert [name for name in re.findall(r"`((?:georeason|gr)(?:\.\w+)+)", text) if not is_defined(name)] == []


def test_the_layout_has_every_package():
    layout = prose(PAGES["architecture"]).partition("## Layout")[2]
    listed = re.findall(r"`(\w+)/`", "".join(re.findall(r"^\| `.*?\|", layout, re.MULTILINE)))
    assert sorted(listed) == sorted(path.parent.name for path in LIBRARY.glob("*/__init__.py"))


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_have_those_options_and_settings(page):
    for words in commands(page, "georeason"):
        if not any(word in ("FORMAT", "PATH") for word in words):
            _, rest = parser().parse_known_args(words)
            assert {word.partition("=")[0] for word in rest} <= Settings.model_fields.keys(), words
    for target, *variables in commands(page, "make"):
        assert re.search(rf'"make {target} ', (ROOT / "Makefile").read_text())  # in its help
        settings = (word for variable in variables if variable.startswith("SET=") for word in variable[4:].split())
        assert {word.partition("=")[0] for word in settings} <= Settings.model_fields.keys()


def test_the_api_page_has_every_public_name_and_command():
    text = prose(PAGES["api"])
    assert set(re.findall(r"`gr\.(\w+)", text)) == set(gr.__all__)
    offered = re.findall(r"^    (\w+)\b", parser().format_help(), re.MULTILINE)
    assert sorted(re.findall(r"^\| `georeason (\w+)", text, re.MULTILINE)) == sorted(offered)


def test_the_settings_page_has_every_setting_and_says_who_takes_it():
    def names(cell):
        return re.findall(r"`(\w+)`", cell)

    rows = [line.split(" | ") for line in prose(PAGES["settings"]).splitlines() if line.startswith("| ")]
    assert sorted(name for row in rows for name in names(row[0])) == sorted(Settings.model_fields)
    taken = {row[0].strip("| `"): set(names(row[1])) for row in rows if len(row) == 2}
    for function, config in {"gr.train_sft": configs.SftConfig, "gr.train_rl": rl.RlConfig}.items():
        assert taken["Both functions"] | taken[function] == {*config.model_fields, *api.SHARED}
    methods = {
        "ear": rl.EarMethodConfig,
        "remotezero": remotezero.ZeroMethodConfig,
        "tree-grpo": geosolver.TreeMethodConfig,
    }
    for method, config in methods.items():
        assert taken[f"--method {method}"] == config.model_fields.keys() - rl.RlConfig.model_fields.keys()
